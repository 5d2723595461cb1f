//! The quantized formats of safetensors and PyTorch files, which save a weight as a bundle of tensors.
//!
//! The tensors that are present say which weights are quantized, so a config's ignore lists and patterns are not needed.
//! A bundle's shape comes from the spec, since some formats keep theirs among the values.

mod awq;
mod bitsandbytes;
mod bundle;
mod gptq;
mod members;
mod rows;
mod scaled;
mod settings;

use std::path::Path;
use std::sync::Arc;

use penstock_protocol::LoadError;
use safetensors::Dtype;

pub(crate) use self::bundle::Bundle;
use self::members::Members;
pub(crate) use self::members::{Fault, is_for_activations};
use self::settings::{Layout, Settings};
pub(crate) use self::settings::{QUANTIZATION_FILES, check_quantization};
use super::{Checkpoint, StoredTensor};
use crate::config::Config;

/// How the name of a tensor of codes may end, and how the name of its weight ends instead.
const CODES: [(&str, &str); 4] =
    [(".qweight", ".weight"), (".weight_packed", ".weight"), ("_proj_packed", "_proj"), ("_proj_blocks", "_proj")];

impl Checkpoint {
    /// Gathers each quantized weight's tensors under the weight's usual name. `config` is the one in `folder`.
    pub(crate) fn bundle(&mut self, config: &Config, folder: &Path) -> Result<(), LoadError> {
        let settings = match (Settings::in_config(config)?, self.first_quantized()) {
            (Some(settings), _) => Arc::new(settings),
            (None, Some(name)) => Arc::new(Settings::elsewhere(config, folder)?.ok_or_else(|| self.undeclared(name))?),
            (None, None) => return Ok(()),
        };
        let weights = Vec::from_iter(self.tensors.iter().filter_map(|(name, it)| self.weight_of(name, it, &settings)));
        for (weight, codes) in weights {
            let stand_in = self.tensors.remove(&codes).expect("the name was just listed");
            if self.tensors.contains_key(&weight) {
                return Err(LoadError::new(
                    format!("{} has both `{weight:.200}` and `{codes:.200}`", self.name),
                    "Remove the files of the earlier save, or quantize the model again into an empty folder.",
                ));
            }
            let members = Members::take(&weight, (codes, &stand_in), settings.layout.roles(), &mut self.tensors);
            self.bundles
                .extend(members.map(|members| (weight.clone(), Bundle { members, settings: settings.clone() })));
            self.tensors.insert(weight, stand_in);
        }
        if self.bundles.is_empty() && settings.has_weights {
            return Err(LoadError::new(
                format!(
                    "{} names {}, and {} has no weight in that format",
                    settings.origin, settings.method, self.name
                ),
                "If the model was dequantized or merged, remove that. Otherwise save it again with the tool that \
                 quantized it.",
            ));
        }
        self.method = Some(settings.method);
        Ok(())
    }

    /// If the tensor called `name` has a weight's codes, returns the names of the weight and of the codes.
    fn weight_of(&self, name: &str, stored: &StoredTensor, settings: &Settings) -> Option<(String, String)> {
        let renamed = CODES.iter().find_map(|(codes, weight)| Some(format!("{}{weight}", name.strip_suffix(codes)?)));
        let is_bytes = |it: &super::InFile| matches!(it.dtype, Dtype::I8 | Dtype::U8) || scaled::is_fp8(it.dtype);
        // bitsandbytes may give its bytes any type, and floats beside a scale are a fault to report.
        let mut beside = [".absmax", "_scale", "_scale_inv"].iter().map(|ending| format!("{name}{ending}"));
        let has_codes = (name.ends_with(".weight") || name.ends_with("_proj"))
            && matches!(settings.layout, Layout::Scaled | Layout::Bitsandbytes)
            && (stored.in_file().is_some_and(is_bytes) || beside.any(|it| self.tensors.contains_key(&it)));
        renamed.or_else(|| has_codes.then(|| name.into())).map(|weight| (weight, name.into()))
    }

    /// The name of a tensor that only a quantized weight has.
    fn first_quantized(&self) -> Option<&String> {
        let endings = CODES.iter().map(|it| it.0).chain([".absmax", ".SCB", ".weight_scale", ".weight_scale_inv"]);
        self.tensors.keys().find(|name| endings.clone().any(|ending| name.ends_with(ending)))
    }

    fn undeclared(&self, name: &str) -> LoadError {
        LoadError::new(
            format!(
                "{} has `{name:.200}`, which is part of a quantized weight, and config.json has no `quantization_config`",
                self.name
            ),
            "Use the config.json that was saved with these weights.",
        )
    }
}
