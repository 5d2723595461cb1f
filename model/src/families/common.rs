//! The config fields and modules that several families share.

use penstock_ops::{Activation, MAX_HEAD_SIZE, Mask};

use crate::config::Config;
use crate::spec::{self, Editor, Heads, MatrixSlot, ModelSpec, Part, VectorSlot};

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

/// The embeddings' weights, with the head's among them if the config ties it.
pub(super) fn tied(config: &Config, by_default: bool, embeddings: &[&str]) -> Vec<String> {
    let head = config.or("tie_word_embeddings", by_default).then_some(&"lm_head");
    embeddings.iter().chain(head).map(|module| format!("{module}.weight")).collect()
}

/// The same stack, after an `edit` to each part of its matrices and vectors.
pub(super) fn edited(stack: &Stack, edit: impl Fn(&mut Part)) -> Stack {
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

/// The entries of `layer_types`, in their current spelling, if the config has them. Each must be among the `known`.
pub(super) fn listed_layer_types(config: &Config, field: &str, known: &[&'static str]) -> Option<Vec<&'static str>> {
    let find = |name: &String| {
        let name = match name.as_str() {
            "mamba" => "linear_attention",
            "attention" => "full_attention",
            name => name,
        };
        known.iter().copied().find(|&known| known == name)
    };
    let types = config.optional::<Vec<String>>(field)?.iter().map(find).collect::<Option<Vec<_>>>();
    if types.is_none() {
        config.unsupported(field, &format!("For this family it implements {}.", known.join(", ")));
    }
    types
}

/// The type of each of so many `layers`, by `layer_types` or, without that field, by `rule`.
pub(super) fn layer_types(
    config: &Config,
    layers: usize,
    known: &[&'static str],
    rule: impl Fn(usize) -> &'static str,
) -> Vec<&'static str> {
    match listed_layer_types(config, "layer_types", known) {
        Some(types) if types.len() == layers => return types,
        Some(_) => config.invalid("layer_types", &format!("it must have an entry for each of the {layers} layers")),
        None => {}
    }
    (0..layers).map(rule).collect()
}

/// Whether each layer has a sliding window, by `layer_types` or, without that field, by `rule`.
pub(super) fn sliding_layers(config: &Config, spec: &ModelSpec, rule: impl Fn(usize) -> bool) -> Vec<bool> {
    let known @ [full, sliding] = ["full_attention", "sliding_attention"];
    let types = layer_types(config, spec.network.main.layers.len(), &known, |it| if rule(it) { sliding } else { full });
    types.into_iter().map(|kind| kind == sliding).collect()
}
