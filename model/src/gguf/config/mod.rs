//! Turns a GGUF file's metadata into the fields of a `config.json`.
//!
//! Where the converter writes no key, a field follows from the tensors that are there, or has the value that llama.cpp
//! takes for the architecture. Sizes of feed-forwards come from the tensors, since several converters only guess them.

mod common;
mod decoders;
mod encoders;
mod hybrids;
mod keys;
mod merged;
pub(super) mod rope;

use penstock_gguf::Gguf;
use penstock_protocol::LoadError;
use serde_json::{Map, Value, json};

use self::common::common;
pub(super) use self::encoders::POOLING;
use self::keys::Keys;
use self::merged::merged;

/// Gives the fields in which an architecture differs from [`common`].
type Architecture = fn(&Keys) -> Value;

/// By `general.architecture`.
const ARCHITECTURES: &[(&str, Architecture)] = &[
    ("bert", encoders::bert),
    ("bloom", |_| json!({"model_type": "bloom"})),
    ("cohere2", decoders::cohere2),
    ("deepseek2", decoders::deepseek),
    ("falcon", decoders::falcon),
    ("gemma", |_| json!({"model_type": "gemma"})),
    ("gemma2", decoders::gemma2),
    ("gemma3", decoders::gemma3),
    ("gemma4", decoders::gemma4),
    ("glm4", decoders::glm4),
    ("glm4moe", decoders::glm4_moe),
    ("gpt-oss", decoders::gpt_oss),
    ("gpt2", |keys| decoders::gpt(keys, "gpt2")),
    ("gptneox", decoders::gpt_neox),
    ("granite", hybrids::granite),
    ("granitehybrid", hybrids::granite),
    ("granitemoe", hybrids::granite),
    ("lfm2", hybrids::lfm2),
    ("lfm2moe", hybrids::lfm2_moe),
    ("lfm3", hybrids::lfm3),
    ("llama", decoders::llama),
    ("llama4", decoders::llama4),
    ("minimax-m2", |keys| decoders::only_experts(keys, "minimax_m2")),
    ("mistral3", decoders::mistral3),
    ("nemotron_h", hybrids::nemotron),
    ("nemotron_h_moe", hybrids::nemotron),
    ("olmo2", decoders::olmo2),
    ("olmoe", |keys| decoders::only_experts(keys, "olmoe")),
    ("phi2", |keys| json!({"model_type": "phi", "qk_layernorm": keys.has("attn_q_norm.weight")})),
    ("phi3", decoders::phi3),
    ("qwen2", |_| json!({"model_type": "qwen2"})),
    ("qwen2moe", |keys| decoders::qwen_moe(keys, "qwen2_moe", false)),
    ("qwen2vl", |_| json!({"model_type": "qwen2"})),
    ("qwen3", |_| json!({"model_type": "qwen3"})),
    ("qwen35", |keys| hybrids::delta_net(keys, "qwen3_5_text")),
    ("qwen35moe", |keys| hybrids::delta_net(keys, "qwen3_5_moe_text")),
    ("qwen3moe", |keys| decoders::qwen_moe(keys, "qwen3_moe", true)),
    ("qwen3next", |keys| hybrids::delta_net(keys, "qwen3_next")),
    ("qwen3vl", |_| json!({"model_type": "qwen3"})),
    ("qwen3vlmoe", |keys| decoders::qwen_moe(keys, "qwen3_moe", true)),
    ("qwen4exp", hybrids::qwen4),
    ("smollm3", decoders::smollm3),
    ("starcoder", |keys| decoders::gpt(keys, "gpt_bigcode")),
    ("starcoder2", decoders::starcoder2),
    ("t5", encoders::t5),
    ("t5encoder", encoders::t5),
];

/// Each of these keys changes what llama.cpp computes.
const UNSUPPORTED: &[&str] = &[
    "attention.clamp_kqv",
    "classifier.activation",
    "classifier.pooling_type",
    "classifier_free_guidance",
    "decision.block_count",
    "decision.type",
    "realtime_delay_tokens",
];

/// The file's `general.architecture`, and its config.
pub(super) fn read(gguf: &Gguf) -> Result<(&'static str, Map<String, Value>), LoadError> {
    let (name, own) = architecture(gguf)?;
    let keys = Keys::new(gguf, name);
    UNSUPPORTED.iter().for_each(|key| keys.refuse(key));
    if name != "bert" && name != "t5encoder" {
        keys.only("attention.causal", true);
    }
    if let Some(key) = gguf.metadata.values.keys().find(|key| key.starts_with("prism.hadamard.")) {
        let cause = format!("{}: its weights are rotated, which Penstock does not undo", gguf.metadata.quote(key));
        keys.fault(LoadError::new(cause, "Use a file that was converted without the Hadamard transform."));
    }
    let Value::Object(fields) = merged([common(&keys), own(&keys), encoders::head(&keys)]) else { unreachable!() };
    keys.finish().map(|()| (name, fields))
}

fn architecture(gguf: &Gguf) -> Result<(&'static str, Architecture), LoadError> {
    const KEY: &str = "general.architecture";
    let (metadata, file) = (&gguf.metadata, &gguf.metadata.file);
    let (cause, remedy) = match (metadata.get("general.type")?, metadata.get(KEY)?) {
        (Some("mmproj" | "clip-vision"), _) | (_, Some("clip")) => (
            format!("{file} is an `mmproj` file: the image or audio encoder of a model, without its language model"),
            "Serve the model's other GGUF file, whose name has no `mmproj`. This one is found beside it.".into(),
        ),
        (Some("adapter"), _) => (
            format!("{file} is a LoRA adapter in llama.cpp's format, and not a model"),
            "Serve the adapter as PEFT saved it. Its base model may be a GGUF file.".into(),
        ),
        (Some("imatrix"), _) => (
            format!("{file} is an importance matrix, which only guides quantization, and not a model"),
            "Serve one of the model's quantized files.".into(),
        ),
        _ if gguf.tensors.is_empty() => {
            (format!("{file} has no tensors"), "Convert the model without `--vocab-only`.".into())
        }
        _ => {
            let name: &str = metadata.require(KEY)?;
            if let Some(&known) = ARCHITECTURES.iter().find(|(known, _)| *known == name) {
                return Ok(known);
            }
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|(name, _)| *name)).join(", ");
            (
                format!("{}, which Penstock does not implement", metadata.quote(KEY)),
                format!("Penstock serves GGUF files of these architectures: {known}."),
            )
        }
    };
    Err(LoadError::new(cause, remedy))
}
