//! One short file for each architecture, which turns `config.json` into a spec.
//!
//! A field's default is the one in transformers' config class, since a saved config may leave such fields out.

mod bart;
mod gpt2;
mod llama;
mod rotary;
mod t5;

use penstock_kernels::{Activation, Attention, MAX_HEAD_SIZE, Mask};
use penstock_protocol::LoadError;

use crate::Config;
use crate::spec::{self, Heads, MatrixSlot, ModelSpec, VectorSlot};

type Linear = spec::Linear<MatrixSlot, VectorSlot>;
type Family = fn(&Config) -> Result<ModelSpec, LoadError>;

/// By `model_type`.
const FAMILIES: &[(&str, Family)] =
    &[("bart", bart::bart), ("gpt2", gpt2::gpt2), ("llama", llama::llama), ("t5", t5::t5)];

pub(crate) fn describe(config: &Config) -> Result<ModelSpec, LoadError> {
    let model_type: String = config.required("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<&str> = FAMILIES.iter().map(|(name, _)| *name).collect();
        return Err(config.unsupported("model_type", format!("It serves these types: {}.", known.join(", "))));
    };
    if config.has("quantization_config") {
        return Err(config.unsupported("quantization_config", "Serve the model as it was before it was quantized."));
    }
    let spec = family(config)?;
    for Heads { queries, cached, size } in spec.network.stacks().map(|stack| stack.heads) {
        if !(1..=MAX_HEAD_SIZE).contains(&size) || queries % cached != 0 {
            return Err(LoadError::new(
                format!("config.json describes {queries} query heads and {cached} key heads, each of {size} values"),
                format!("A head has 1 to {MAX_HEAD_SIZE} values, and the key heads must divide the query heads."),
            ));
        }
    }
    Ok(spec)
}

/// The activation that the field `field` names, by transformers' names.
fn activation(config: &Config, field: &str, default: &str) -> Result<Activation, LoadError> {
    match config.or(field, default.to_owned())?.as_str() {
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Ok(Activation::GeluTanh)
        }
        "linear" => Ok(Activation::Identity),
        _ => Err(config.unsupported(field, "It implements relu, silu, gelu and gelu's tanh forms.")),
    }
}

/// As many key heads as query heads, which together are as wide as the model.
fn even_heads(config: &Config, field: &str, default: usize, width: usize) -> Result<Heads, LoadError> {
    match config.size(field, default)? {
        heads if width.is_multiple_of(heads) => Ok(Heads { queries: heads, cached: heads, size: width / heads }),
        _ => Err(config.invalid(field, &format!("it must divide the model's width, {width}"))),
    }
}

/// Plain scaled dot-product attention.
fn scores(heads: Heads, mask: Mask) -> Attention<VectorSlot> {
    Attention { heads: heads.queries, scale: (heads.size as f32).sqrt().recip(), soft_cap: None, bias: None, mask }
}

/// The embeddings' weights, with the head's among them if the config ties it.
fn tied(config: &Config, by_default: bool, embeddings: &[&str]) -> Result<Vec<String>, LoadError> {
    let head = config.or("tie_word_embeddings", by_default)?.then_some(&"lm_head");
    Ok(embeddings.iter().chain(head).map(|module| format!("{module}.weight")).collect())
}
