use penstock_ops::{Attention, Mask};
use serde_json::json;

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, heads, tied};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, SelfAttention, Sublayer, VectorSlot};

/// Which linear layers have a bias.
#[derive(Clone, Copy, Default)]
pub(super) struct Biases {
    pub(super) attention_input: bool,
    pub(super) attention_output: bool,
    pub(super) feed_forward: bool,
}

impl Biases {
    pub(super) fn of_attention(config: &Config) -> Self {
        let bias = config.or("attention_bias", false);
        Self { attention_input: bias, attention_output: bias, feed_forward: false }
    }
}

pub(super) fn llama(config: &Config) -> ModelSpec {
    with_rope(config, Biases { feed_forward: config.or("mlp_bias", false), ..Biases::of_attention(config) })
}

/// Builds Llama with another family's biases.
pub(super) fn with_rope(config: &Config, biases: Biases) -> ModelSpec {
    let mut spec = without_rope(config, biases);
    add_rope(&mut spec, |head_dim, positions| RopeConfig::new(config, head_dim, positions));
    spec
}

/// Adds the RoPE that `fields` describes for the spec's head size and positions.
pub(super) fn add_rope<'a>(spec: &mut ModelSpec, fields: impl FnOnce(usize, usize) -> RopeConfig<'a>) {
    let (rotary, positions) = fields(spec.network.main.heads().head_dim, spec.positions.unwrap_or(1)).read();
    spec.network.main.rotaries.push(rotary);
    spec.positions = Some(positions);
}

/// Gives the layers with full attention one RoPE, and those that `slides` picks another. Older configs have the two
/// bases in the fields of `bases`, which also has their defaults, and scale only the first.
pub(super) fn add_rope_by_layer_type(
    config: &Config,
    spec: &mut ModelSpec,
    slides: &[bool],
    bases: [(Option<&str>, f64); 2],
) {
    let (section, positions) = (config.section("rope_parameters"), spec.positions.unwrap_or(1));
    let kinds = [(false, "full_attention", config.section("rope_scaling")), (true, "sliding_attention", None)];
    if section.as_ref().is_some_and(|section| !kinds.iter().any(|(_, kind, _)| section.has(kind))) {
        config.invalid("rope_parameters", "this family needs them under `full_attention` and `sliding_attention`");
    }
    let stack = &mut spec.network.main;
    for ((is_sliding, kind, scaling), (field, default)) in kinds.into_iter().zip(bases) {
        let (rotary, mut head_dim) = (Some(stack.rotaries.len()), None);
        for (_, attention) in stack.attentions_mut().filter(|(index, _)| slides[*index] == is_sliding) {
            (attention.rotary, head_dim) = (rotary, Some(attention.heads().head_dim));
        }
        let Some(rotary_dim) = head_dim else { continue };
        let own = section.as_ref().and_then(|section| section.section(kind));
        let base = own.as_ref().and_then(|own| own.positive("rope_theta")).or_else(|| config.positive(field?));
        let (mut section, base) = (scaling.or(own), base.unwrap_or(default));
        if let Some((section, share)) = section.as_mut().zip(config.positive("partial_rotary_factor")) {
            *section = section.with_defaults(json!({"partial_rotary_factor": share}));
        }
        stack.rotaries.push(RopeConfig { config, section, base, rotary_dim, positions }.read().0);
    }
}

pub(super) fn rms_norm_eps(config: &Config) -> f32 {
    config.or("rms_norm_eps", 1e-6)
}

/// Builds all of Llama but its RoPE.
pub(super) fn without_rope(config: &Config, biases: Biases) -> ModelSpec {
    let (vocab_size, hidden_size) = (config.size("vocab_size", 32_000), config.size("hidden_size", 4096));
    let (intermediate_size, num_heads) =
        (config.size("intermediate_size", 11_008), config.size("num_attention_heads", 32));
    let head_dim = config.size("head_dim", (hidden_size / num_heads).max(1));
    let heads = heads(config, num_heads, config.size("num_key_value_heads", num_heads), head_dim);
    let (eps, activation) = (rms_norm_eps(config), activation(config, "hidden_act", "silu"));

    let layer = |index: usize| {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let project = |module: &str, count: usize| {
            Linear::new(&at(module), count * heads.head_dim, hidden_size, biases.attention_input)
        };
        let input = project("self_attn.q_proj", num_heads)
            .fused_with(project("self_attn.k_proj", heads.num_kv_heads))
            .fused_with(project("self_attn.v_proj", heads.num_kv_heads));
        let output =
            Linear::new(&at("self_attn.o_proj"), hidden_size, num_heads * heads.head_dim, biases.attention_output);
        let attention =
            SelfAttention { rotary: Some(0), ..SelfAttention::new(input, Attention::new(heads, Mask::Causal), output) };
        let up_proj = |module: &str| Linear::new(&at(module), intermediate_size, hidden_size, biases.feed_forward);
        let down = Linear::new(&at("mlp.down_proj"), hidden_size, intermediate_size, biases.feed_forward);
        let dense = Dense::new(up_proj("mlp.gate_proj").gating(up_proj("mlp.up_proj")), down);
        let norm = |module: &str| VectorSlot::rms_norm(&at(module), hidden_size, eps);
        Layer {
            mixer: Sublayer::new(norm("input_layernorm"), Mixer::Attention(attention)),
            cross_attention: None,
            feed_forward: Sublayer::new(norm("post_attention_layernorm"), FeedForward::Dense(dense)),
        }
    };
    let decoder = Stack {
        embedding: Embedding::new(MatrixSlot::table("model.embed_tokens", vocab_size, hidden_size)),
        rotaries: Vec::new(),
        layout: LayerLayout::PreNorm,
        activation,
        layers: (0..config.layers("num_hidden_layers", 32)).map(layer).collect(),
        final_norm: Some(VectorSlot::rms_norm("model.norm", hidden_size, eps)),
        hyper: None,
    };
    let positions = Some(config.length("max_position_embeddings", 2048));
    ModelSpec { positions, ..ModelSpec::new("model.", None, decoder, tied(config, false, &["model.embed_tokens"])) }
}
