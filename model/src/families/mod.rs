//! One short file for each architecture, which turns `config.json` into a spec and says only how it differs.
//!
//! A field's default is the one in transformers' config class, since a saved config may leave such fields out.

mod bart;
mod bert;
mod bloom;
pub(crate) mod classes;
mod cohere;
mod common;
mod deepseek;
mod falcon;
mod gemma;
mod gemma4;
mod glm;
mod glm4_moe;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod gptj;
mod granite;
mod granite_moe;
pub(crate) mod heads;
mod latent;
mod led;
mod lfm;
mod llama;
mod llama4;
mod m2m_100;
mod marian;
mod minimax;
mod mistral;
mod moe;
mod nemotron;
mod ngrams;
mod olmo;
mod opt;
mod phi;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen4;
mod recurrent;
mod rotary;
mod smollm;
mod starcoder;
mod t5;
mod t5gemma;
pub(crate) mod vision;
mod whisper;
mod wrappers;

use std::collections::BTreeMap;

use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use self::classes::{CLASSIFIER, ENCODER, is_saved_as};
use crate::WeightFiles;
use crate::config::Config;
use crate::spec::{Head, ModelSpec, Pooler, Pooling};

type Family = fn(&Config) -> ModelSpec;

/// By `model_type`.
const FAMILIES: &[(&str, Family)] = &[
    ("bart", bart::bart),
    ("bloom", bloom::bloom),
    ("cohere2", cohere::cohere2),
    ("deepseek_v2", deepseek::deepseek_v2),
    ("deepseek_v3", deepseek::deepseek_v3),
    ("falcon", falcon::falcon),
    ("gemma", gemma::gemma),
    ("gemma2", gemma::gemma2),
    ("gemma3_text", gemma::gemma3),
    ("gemma4_text", gemma4::gemma4),
    ("gemma4_unified_text", gemma4::gemma4_unified),
    ("glm4", glm::glm4),
    ("glm4_moe", glm4_moe::glm4_moe),
    ("glm4_moe_lite", deepseek::glm4_moe_lite),
    ("gpt2", gpt2::gpt2),
    ("gpt_bigcode", starcoder::gpt_bigcode),
    ("gpt_neox", gpt_neox::gpt_neox),
    ("gpt_oss", gpt_oss::gpt_oss),
    ("gptj", gptj::gptj),
    ("granite", granite::granite),
    ("granitemoe", granite::granite_moe),
    ("granitemoehybrid", granite::granite_hybrid),
    ("granitemoeshared", granite::granite_moe_shared),
    ("led", led::led),
    ("lfm2", lfm::lfm2),
    ("lfm2_moe", lfm::lfm2_moe),
    ("lfm3", lfm::lfm3),
    ("llama", llama::llama),
    ("llama4_text", llama4::llama4),
    ("longt5", t5::longt5),
    ("m2m_100", m2m_100::m2m_100),
    ("marian", marian::marian),
    ("mbart", bart::mbart),
    ("minimax_m2", minimax::minimax_m2),
    ("ministral3", mistral::ministral3),
    ("mistral", mistral::mistral),
    ("mixtral", mistral::mixtral),
    ("mt5", t5::mt5),
    ("nemotron_h", nemotron::nemotron_h),
    ("olmo2", olmo::olmo2),
    ("olmo3", olmo::olmo3),
    ("olmoe", olmo::olmoe),
    ("opt", opt::opt),
    ("pegasus", marian::pegasus),
    ("phi", phi::phi),
    ("phi3", phi3::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen2_5_vl_text", qwen::qwen2_vl),
    ("qwen2_moe", qwen::qwen2_moe),
    ("qwen2_vl_text", qwen::qwen2_vl),
    ("qwen3", qwen::qwen3),
    ("qwen3_5_moe_text", qwen3_5::qwen3_5_moe),
    ("qwen3_5_text", qwen3_5::qwen3_5),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_next", qwen3_5::qwen3_next),
    ("qwen3_vl_moe_text", qwen::qwen3_vl_moe),
    ("qwen3_vl_text", qwen::qwen3_vl),
    ("qwen4_exp_text", qwen4::qwen4_exp),
    ("qwen4_moe_text", qwen4::qwen4_moe),
    ("qwen4_text", qwen4::qwen4),
    ("smollm3", smollm::smollm3),
    ("starcoder2", starcoder::starcoder2),
    ("t5", t5::t5),
    ("t5gemma", t5gemma::t5gemma),
    ("t5gemma2", t5gemma::t5gemma2),
    ("umt5", t5::umt5),
    ("whisper", whisper::whisper),
];

const ENCODERS: &[(&str, Family)] = &[
    ("bert", bert::bert),
    ("camembert", bert::xlm_roberta),
    ("distilbert", bert::distilbert),
    ("mpnet", bert::mpnet),
    ("roberta", bert::roberta),
    ("xlm-roberta", bert::xlm_roberta),
];

/// Each pair has how a class's name starts, and the `model_type` that its published configs leave out.
const UNTYPED: &[(&str, &str)] = &[("UMT5", "umt5")];

/// The fields of a `config.json`, with the `model_type` that its class implies if it has none.
pub(crate) fn with_model_type(mut fields: Map<String, Value>) -> Map<String, Value> {
    let class = fields.get("architectures").and_then(|classes| classes[0].as_str()).unwrap_or_default();
    if let Some(&(_, model_type)) = UNTYPED.iter().find(|(start, _)| class.starts_with(start)) {
        fields.entry("model_type").or_insert(model_type.into());
    }
    fields
}

/// The stacks that a family has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FamilyKind {
    Decoder,
    Encoder,
    EncoderDecoder,
    /// An encoder-decoder whose encoder is also served alone.
    Either,
}

/// It is `None` for an unknown `model_type`.
pub(crate) fn family_kind(config: &Config) -> Option<FamilyKind> {
    let model_type = config.peek("model_type")?.as_str()?;
    let is_among = |families: &[(&str, Family)]| families.iter().any(|(name, _)| *name == model_type);
    match model_type {
        "t5" | "mt5" | "umt5" => Some(FamilyKind::Either),
        "bart" | "led" | "longt5" | "m2m_100" | "marian" | "mbart" | "pegasus" | "t5gemma" | "t5gemma2" | "whisper" => {
            Some(FamilyKind::EncoderDecoder)
        }
        _ if is_among(ENCODERS) => Some(FamilyKind::Encoder),
        _ => (is_among(FAMILIES) || wrappers::names().any(|name| name == model_type)).then_some(FamilyKind::Decoder),
    }
}

/// The config's `model_type`, and its spec.
pub(crate) fn describe(config: &Config) -> Result<(&'static str, ModelSpec), LoadError> {
    let wrapped = wrappers::text_model(config);
    let text = wrapped.as_ref().map_or(config, |(_, text)| text);
    let (model_type, kind) = (text.text("model_type", ""), family_kind(text));
    let family = FAMILIES.iter().chain(ENCODERS).find(|(name, _)| *name == model_type).copied();
    let family = match wrapped {
        Some((name, _)) => family.filter(|_| kind == Some(FamilyKind::Decoder)).map(|(_, family)| (name, family)),
        None => family,
    };
    let is_encoder = kind == Some(FamilyKind::Encoder);
    if names_own_code(config, family.filter(|_| !is_encoder).map(|family| family.0)) {
        let cause = "config.json's `auto_map` says that the model needs its own Python code, which Penstock never runs";
        config.fault(cause.into(), "If it is one of the standard architectures, remove `auto_map` from config.json.");
    }
    if let Some(config) = [config, text].into_iter().find(|it| !is_encoder && !it.or("is_causal", true)) {
        config.unsupported("is_causal", "It runs this family as a decoder, in which no token sees ahead.");
    }
    if config.has("transformers_weights")
        && !WeightFiles::MODEL[..2].contains(&&*config.text("transformers_weights", ""))
    {
        config.unsupported("transformers_weights", "Rename that file to model.safetensors, and remove the field.");
    }
    let Some((name, family)) = family else {
        let mut generators = Vec::from_iter(FAMILIES.iter().map(|(name, _)| *name).chain(wrappers::names()));
        generators.sort_unstable();
        let encoders = Vec::from_iter(ENCODERS.iter().map(|(name, _)| *name));
        let [generators, encoders] = [generators, encoders].map(|names| names.join(", "));
        let remedy = format!(
            "Penstock serves text generators of these types: {generators}. It classifies and embeds with {encoders}."
        );
        match config.has("model_type") {
            true => text.unsupported("model_type", &remedy),
            false => {
                config.fault("config.json has no `model_type`, so `save_pretrained` did not write it".into(), &remedy)
            }
        }
        return Err(config.finish().expect_err("a fault was just recorded"));
    };
    let mut spec = family(text);
    // Transformers lets any family's layers override its fields.
    if text.is_on("per_layer_config") && !text.has_read_section("per_layer_config") {
        text.unsupported("per_layer_config", &format!("It gives all layers of {name} the same settings."));
    }
    if is_saved_as(config, CLASSIFIER) && spec.network.head.tokens().is_some() {
        if spec.network.encoder.is_none() {
            spec = heads::with_score(config, name, spec);
        } else {
            let cause = format!("the model was saved as a sequence classifier, and Penstock has none for {name}");
            config.fault(cause, "Of the encoder-decoders, Penstock classifies with bart, mbart, t5, mt5 and umt5.");
        }
    } else if is_saved_as(config, ENCODER) && family_kind(config) == Some(FamilyKind::Decoder) {
        // The sentence-transformers modules replace this pooler later.
        spec = spec.with_head(Head::Embedding(Pooler { poolings: vec![Pooling::Last], stages: Vec::new() }));
    }
    config.finish().map(|()| (name, spec))
}

/// A model that transformers has since taken in, such as Phi-3, still names its old code, under the standard class name.
fn names_own_code(config: &Config, family: Option<&str>) -> bool {
    let auto_map: BTreeMap<String, Value> = config.or("auto_map", BTreeMap::new());
    let mut models = auto_map.iter().filter(|(auto_class, _)| auto_class.starts_with("AutoModel"));
    let Some(family) = family else { return models.next().is_some() };
    let standard = family.replace("_text", "").replace('_', "") + "for";
    let loader = match classes::saved(config) {
        Some(class) if class.ends_with(CLASSIFIER) => CLASSIFIER,
        Some(class) if class.ends_with(ENCODER) => "AutoModel",
        _ => "LM",
    };
    models.filter(|(auto_class, _)| auto_class.ends_with(loader)).filter_map(|(_, class)| class.as_str()).any(|class| {
        !class.rsplit('.').next().is_some_and(|name| name.to_lowercase().replace('_', "").starts_with(&standard))
    })
}
