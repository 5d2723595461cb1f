//! One short file for each architecture, which turns `config.json` into a spec and says only how it differs.
//!
//! A field's default is the one in transformers' config class, since a saved config may leave such fields out.

mod bart;
mod bert;
mod common;
mod gemma;
mod gpt2;
mod gpt_neox;
mod gptj;
pub(crate) mod heads;
mod llama;
mod m2m_100;
mod marian;
mod mistral;
mod phi3;
mod qwen;
mod rotary;
mod t5;

use std::collections::BTreeMap;

use penstock_protocol::LoadError;
use serde_json::Value;

use crate::WeightFiles;
use crate::config::Config;
use crate::spec::ModelSpec;

type Family = fn(&Config) -> ModelSpec;

/// By `model_type`.
const FAMILIES: &[(&str, Family)] = &[
    ("bart", bart::bart),
    ("gemma2", gemma::gemma2),
    ("gemma3", gemma::gemma3_language_model),
    ("gemma3_text", gemma::gemma3),
    ("gpt2", gpt2::gpt2),
    ("gpt_neox", gpt_neox::gpt_neox),
    ("gptj", gptj::gptj),
    ("llama", llama::llama),
    ("m2m_100", m2m_100::m2m_100),
    ("marian", marian::marian),
    ("mbart", bart::mbart),
    ("mistral", mistral::mistral),
    ("mixtral", mistral::mixtral),
    ("mt5", t5::mt5),
    ("pegasus", marian::pegasus),
    ("phi3", phi3::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("t5", t5::t5),
];

const ENCODERS: &[(&str, Family)] = &[
    ("bert", bert::bert),
    ("camembert", bert::xlm_roberta),
    ("distilbert", bert::distilbert),
    ("mpnet", bert::mpnet),
    ("roberta", bert::roberta),
    ("xlm-roberta", bert::xlm_roberta),
];

/// What a family can be served as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sides {
    /// With an encoder before it, or not.
    Decoder,
    Encoder,
    Either,
}

pub(crate) fn sides(config: &Config) -> Sides {
    match config.peek("model_type").and_then(Value::as_str).unwrap_or_default() {
        "t5" | "mt5" => Sides::Either,
        model_type if ENCODERS.iter().any(|(name, _)| *name == model_type) => Sides::Encoder,
        _ => Sides::Decoder,
    }
}

/// The config's `model_type`, and its spec.
pub(crate) fn describe(config: &Config) -> Result<(&'static str, ModelSpec), LoadError> {
    let model_type = config.text("model_type", "");
    let family = FAMILIES.iter().chain(ENCODERS).find(|(name, _)| *name == model_type);
    let is_encoder = sides(config) == Sides::Encoder;
    if names_own_code(config, family.filter(|_| !is_encoder).map(|family| family.0)) {
        let cause = "config.json's `auto_map` says that the model needs its own Python code, which Penstock never runs";
        config.fault(cause.into(), "If it is one of the standard architectures, remove `auto_map` from config.json.");
    }
    if config.is_on("quantization_config") {
        config.unsupported("quantization_config", "Serve the model as it was before it was quantized.");
    }
    if !is_encoder && !config.or("is_causal", true) {
        config.unsupported("is_causal", "A decoder that sees ahead cannot generate token by token.");
    }
    if config.has("transformers_weights")
        && !WeightFiles::MODEL[..2].contains(&&*config.text("transformers_weights", ""))
    {
        config.unsupported("transformers_weights", "Rename that file to model.safetensors, and remove the field.");
    }
    let Some(&(name, family)) = family else {
        let [generators, encoders] =
            [FAMILIES, ENCODERS].map(|all| all.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "));
        let remedy = format!(
            "Penstock serves text generators of these types: {generators}. It classifies and embeds with {encoders}."
        );
        match config.has("model_type") {
            true => config.unsupported("model_type", &remedy),
            false => {
                config.fault("config.json has no `model_type`, so `save_pretrained` did not write it".into(), &remedy)
            }
        }
        return Err(config.verdict().expect_err("a fault was just recorded"));
    };
    let spec = family(config);
    config.verdict().map(|()| (name, spec))
}

/// A model that transformers has since taken in, such as Phi-3, still names its old code, under the standard class name.
fn names_own_code(config: &Config, family: Option<&str>) -> bool {
    let classes: BTreeMap<String, Value> = config.or("auto_map", BTreeMap::new());
    let mut models = classes.iter().filter(|(auto_class, _)| auto_class.starts_with("AutoModel"));
    let Some(family) = family else { return models.next().is_some() };
    let standard = family.replace("_text", "").replace('_', "") + "for";
    models
        .filter(|(auto_class, _)| auto_class.ends_with("LM"))
        .filter_map(|(_, class)| class.as_str())
        .any(|class| !class.rsplit('.').next().is_some_and(|name| name.to_lowercase().starts_with(&standard)))
}
