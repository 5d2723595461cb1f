//! The config fields and modules that several families share.

use std::convert::Infallible;

use penstock_ops::{Activation, Attention, MAX_HEAD_SIZE, Mask};

use crate::config::Config;
use crate::spec::{self, Fill, Heads, MatrixSlot, ModelSpec, Part, VectorSlot};

pub(super) type Linear = spec::Linear<MatrixSlot, VectorSlot>;
pub(super) type Dense = spec::Dense<MatrixSlot, VectorSlot>;
pub(super) type FeedForward = spec::FeedForward<MatrixSlot, VectorSlot>;
pub(super) type Layer = spec::Layer<MatrixSlot, VectorSlot>;
pub(super) type Stack = spec::Stack<MatrixSlot, VectorSlot>;

/// The activation that the field `field` names, by transformers' names.
pub(super) fn activation(config: &Config, field: &str, default: &str) -> Activation {
    match config.text(field, default).as_str() {
        "relu" => Activation::Relu,
        "relu2" => Activation::Relu2,
        "sigmoid" => Activation::Sigmoid,
        "silu" | "swish" => Activation::Silu,
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => Activation::GeluTanh,
        "linear" => Activation::Identity,
        _ => {
            config.unsupported(field, "It implements relu, relu2, sigmoid, silu, gelu and gelu's tanh forms.");
            Activation::Identity
        }
    }
}

pub(super) fn heads(config: &Config, num_heads: usize, num_kv_heads: usize, head_dim: usize) -> Heads {
    if !(1..=MAX_HEAD_SIZE).contains(&head_dim) || !num_heads.is_multiple_of(num_kv_heads) {
        config.fault(
            format!(
                "config.json describes {num_heads} query heads and {num_kv_heads} key heads, each of {head_dim} values"
            ),
            &format!("A head has 1 to {MAX_HEAD_SIZE} values, and the key heads must divide the query heads."),
        );
    }
    Heads::new(num_heads, num_kv_heads, head_dim.clamp(1, MAX_HEAD_SIZE))
}

/// Multi-head attention (MHA), where `head_dim` is the hidden size divided by the number of heads.
pub(super) fn even_heads(config: &Config, field: &str, default: usize, hidden_size: usize) -> Heads {
    let count = config.size(field, default);
    if !hidden_size.is_multiple_of(count) {
        config.invalid(field, &format!("it must divide the hidden size, {hidden_size}"));
    }
    heads(config, count, count, hidden_size.div_ceil(count))
}

/// Plain scaled dot-product attention.
pub(super) fn scores(heads: Heads, mask: Mask) -> Attention<VectorSlot> {
    Attention::new(heads, mask)
}

/// The embeddings' weights, with the head's among them if the config ties it.
pub(super) fn tied(config: &Config, by_default: bool, embeddings: &[&str]) -> Vec<String> {
    let head = config.or("tie_word_embeddings", by_default).then_some(&"lm_head");
    embeddings.iter().chain(head).map(|module| format!("{module}.weight")).collect()
}

/// The same stack, after an `edit` to each part of its matrices and vectors.
pub(super) fn edited(stack: &Stack, edit: impl Fn(&mut Part)) -> Stack {
    struct Editor<E>(E);
    impl<E: Fn(&mut Part)> Fill for Editor<E> {
        type Matrix = MatrixSlot;
        type Vector = VectorSlot;
        type Error = Infallible;

        fn matrix(&mut self, slot: &MatrixSlot) -> Result<MatrixSlot, Infallible> {
            let mut slot = slot.clone();
            slot.parts.iter_mut().for_each(&self.0);
            Ok(slot)
        }

        fn vector(&mut self, slot: &VectorSlot) -> Result<VectorSlot, Infallible> {
            let mut slot = slot.clone();
            slot.0.iter_mut().for_each(&self.0);
            Ok(slot)
        }

        fn scalar(&mut self, _: &VectorSlot) -> Result<f32, Infallible> {
            Ok(1.0)
        }
    }
    let Ok(stack) = stack.fill(&mut Editor(edit));
    stack
}

/// The same stack, with the second of each pair of `names` in place of the first.
pub(super) fn renamed(stack: &Stack, names: &[[&str; 2]]) -> Stack {
    edited(stack, |part| names.iter().for_each(|[old, new]| part.name = part.name.replacen(old, new, 1)))
}

/// Gives `sliding_window`, if the config has one, to the layers that `slides` picks by their index.
pub(super) fn set_sliding_window(config: &Config, spec: &mut ModelSpec, slides: impl Fn(usize) -> bool) {
    if config.has("sliding_window") {
        let window = Mask::Window(config.length("sliding_window", 4096));
        let sliding = spec.network.main.attentions_mut().filter(|(index, _)| slides(*index));
        sliding.for_each(|(_, attention)| attention.scores.mask = window);
    }
}

/// Whether each layer has a sliding window, by `layer_types` or, without that field, by `rule`.
pub(super) fn layer_types(config: &Config, spec: &ModelSpec, rule: impl Fn(usize) -> bool) -> Vec<bool> {
    local_layers(config, spec, "sliding_attention", rule)
}

/// As [`layer_types`], for a family that calls its local attention `local`.
pub(super) fn local_layers(config: &Config, spec: &ModelSpec, local: &str, rule: impl Fn(usize) -> bool) -> Vec<bool> {
    let layers = spec.network.main.layers.len();
    let types: Option<Vec<String>> = config.optional("layer_types");
    if types.iter().flatten().any(|kind| kind != local && kind != "full_attention") {
        config.unsupported("layer_types", &format!("It implements full_attention and {local}."));
    }
    match types {
        Some(types) if types.len() == layers => return types.iter().map(|kind| kind == local).collect(),
        Some(_) => config.invalid("layer_types", &format!("it must have an entry for each of the {layers} layers")),
        None => {}
    }
    (0..layers).map(rule).collect()
}
