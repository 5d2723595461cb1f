//! One short file for each kind of vision tower, which turns a multimodal `config.json` into a tower's spec.
//!
//! A tensor's name here begins with its outermost module of the tower, since checkpoints differ in what precedes that.

mod common;
mod gemma4;
mod pixtral;
mod qwen;
mod siglip;

use penstock_protocol::LoadError;

use self::common::{Text, Tower};
use super::wrappers;
use crate::config::Config;
use crate::spec::ModelSpec;

/// It takes the whole config, its `vision_config` and the text model.
type Family = fn(&Config, &Config, &Text) -> Tower;

/// By the `model_type` of the whole model.
const FAMILIES: &[(&str, Family)] = &[
    ("gemma3", siglip::gemma3),
    ("gemma4", gemma4::gemma4),
    ("idefics3", siglip::idefics3),
    ("mistral3", pixtral::mistral3),
    ("qwen2_5_vl", qwen::qwen2_5_vl),
    ("qwen2_vl", qwen::qwen2_vl),
    ("qwen3_5", qwen::qwen3_5),
    ("qwen3_5_moe", qwen::qwen3_5),
    ("qwen3_vl", qwen::qwen3_vl),
    ("qwen3_vl_moe", qwen::qwen3_vl),
    ("smolvlm", siglip::idefics3),
];

/// The tower that feeds the text model of this `spec`. It is `None` if the config describes none.
pub(crate) fn describe(config: &Config, spec: &ModelSpec) -> Option<Result<Tower, LoadError>> {
    let (model_type, text) = wrappers::text_model(config).filter(|_| config.has("vision_config"))?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let names = Vec::from_iter(FAMILIES.iter().map(|(name, _)| *name)).join(", ");
        let cause = format!("Penstock does not implement the vision tower of {model_type}");
        return Some(Err(LoadError::new(cause, format!("It reads images with {names}."))));
    };
    let tower = config.section("vision_config").map(|vision| family(config, &vision, &Text { config: &text, spec }));
    config.finish().map(|()| tower).transpose().map(|tower| {
        tower.map(|mut tower| {
            tower.assign_roles();
            tower
        })
    })
}
