//! Rotary position embeddings, under the older and the newer spelling of their config fields.

use penstock_kernels::Pairing;
use penstock_protocol::LoadError;

use crate::Config;
use crate::spec::Rotary;

/// For the first `width` values of each head.
pub(super) fn rotary(config: &Config, width: usize) -> Result<Rotary, LoadError> {
    let mut base = config.or("rope_theta", 10_000.0_f32)?;
    if let Some(section) = config.section("rope_scaling")?.or(config.section("rope_parameters")?) {
        base = section.or("rope_theta", base)?;
        let field = if section.has("rope_type") { "rope_type" } else { "type" };
        if section.or(field, "default".to_owned())? != "default" {
            return Err(section.unsupported(field, "Only unscaled rotary embeddings are served."));
        }
    }
    let frequencies = (0..width / 2).map(|pair| base.powf((2 * pair) as f32 / width as f32).recip()).collect();
    Ok(Rotary { frequencies, pairing: Pairing::Halves })
}
