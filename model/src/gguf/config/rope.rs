//! A file's RoPE, as transformers' `rope_parameters`.

use penstock_protocol::LoadError;
use serde_json::{Value, json};

use super::keys::Keys;
use super::merged::merged;
use crate::gguf::tensors::stored;

const ORIGINAL: &str = "rope.scaling.original_context_length";
const ATTENTION_FACTOR: &str = "rope.scaling.attn_factor";
const TYPE: &str = "rope.scaling.type";

/// The tensors that become part of the config.
pub(in crate::gguf) const FACTORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// More than any head has pairs.
const MOST_FACTORS: usize = 1 << 12;

pub(super) fn base(keys: &Keys) -> f64 {
    keys.number("rope.freq_base").unwrap_or(1e4)
}

pub(super) fn original_length(keys: &Keys) -> usize {
    keys.count(ORIGINAL).unwrap_or_else(|| keys.size("context_length"))
}

pub(super) fn parameters(keys: &Keys, head_dim: usize) -> Value {
    let [divisors, short, long] = FACTORS.map(|name| factors(keys, name));
    let factor = keys.number("rope.scaling.factor").or(keys.number("rope.scale_linear"));
    let scaling = match keys.get(TYPE).unwrap_or("linear") {
        _ if long.is_some() => json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": long,
            "attention_factor": keys.number(ATTENTION_FACTOR).unwrap_or(1.0),
        }),
        "yarn" => yarn(keys, factor.unwrap_or(1.0)),
        name @ ("none" | "linear") => {
            keys.only(ATTENTION_FACTOR, 1.0);
            let factor = factor.filter(|_| name == "linear");
            json!({"rope_type": factor.map(|_| "linear"), "factor": factor})
        }
        "longrope" => {
            keys.invalid(TYPE, "the converter has left its factors out");
            json!({})
        }
        _ => {
            keys.unsupported(TYPE);
            json!({})
        }
    };
    // The converter stops a pair from turning with a huge divisor. A zero is a header whose data is still to come.
    let multiplier = |divisor: f32| if divisor > 0.0 && divisor < 1e29 { divisor.recip() } else { 0.0 };
    // The half keeps the count whole when the share is multiplied back and rounded down.
    let share = keys.count("rope.dimension_count").map_or(1.0, |count| (count as f64 + 0.5) / head_dim as f64);
    let plain = json!({
        "rope_theta": base(keys), "partial_rotary_factor": share.min(1.0),
        "original_max_position_embeddings": original_length(keys),
        "frequency_multipliers": divisors.map(|divisors| Vec::from_iter(divisors.into_iter().map(multiplier))),
    });
    merged([plain, scaling])
}

/// For a family whose layers with a sliding window have a RoPE of their own, which is never scaled.
pub(super) fn by_layer_type(keys: &Keys, head_dim: usize, usual_base: f64) -> Value {
    let sliding = json!({"rope_theta": keys.number("rope.freq_base_swa").unwrap_or(usual_base)});
    json!({"full_attention": parameters(keys, head_dim), "sliding_attention": sliding})
}

fn yarn(keys: &Keys, factor: f64) -> Value {
    keys.only("rope.scaling.yarn_ext_factor", 1.0);
    // Only `mscale_all_dim` is written, and for DeepSeek a tenth of it. Published models have the `mscale` taken here.
    let all_dim = keys.number("rope.scaling.yarn_log_multiplier");
    let (mscale, all_dim) = match keys.architecture {
        "deepseek2" => (all_dim.map(|it| it * 10.0), all_dim.map(|it| it * 10.0)),
        _ => (all_dim.map(|_| 1.0), all_dim),
    };
    json!({
        "rope_type": "yarn", "factor": factor, "mscale": mscale, "mscale_all_dim": all_dim,
        "attention_factor": keys.number("rope.scaling.yarn_attn_factor").or(keys.number(ATTENTION_FACTOR)),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow"),
        // Earlier files lack the key, and gpt-oss is the one family that does not truncate.
        "truncate": keys.get("rope.scaling.yarn_truncate").unwrap_or(keys.architecture != "gpt-oss"),
    })
}

fn factors(keys: &Keys, name: &str) -> Option<Vec<f32>> {
    let tensor = keys.gguf.tensors.get(name)?;
    let read = match tensor.shape[..] {
        [1..=MOST_FACTORS] => match stored(tensor, None) {
            Some(stored) => stored.read().map_err(|error| error.to_string()),
            None => Err(format!("it is of the type {}", tensor.kind)),
        },
        _ => Err(format!("it has the shape {:?}", tensor.shape)),
    };
    let fault = |why| format!("cannot read RoPE's factors from `{name}` in {}: {why}", keys.gguf.metadata.file);
    Some(read.map_err(|why| keys.fault(LoadError::new(fault(why), "Download the file again."))).ok()?.into_f32())
}
