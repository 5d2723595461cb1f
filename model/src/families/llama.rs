use penstock_ops::Mask;

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, heads, scores, tied};
use super::rotary::RotaryFields;
use crate::config::Config;
use crate::spec::{Embedding, LayerLayout, MatrixSlot, ModelSpec, SelfAttention, Sublayer, VectorSlot};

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
    rotated(config, Biases { feed_forward: config.or("mlp_bias", false), ..Biases::of_attention(config) })
}

/// Llama with another family's biases.
pub(super) fn rotated(config: &Config, biases: Biases) -> ModelSpec {
    let mut spec = unrotated(config, biases);
    rotate(&mut spec, |size, positions| RotaryFields::new(config, size, positions));
    spec
}

/// Adds the rotary that `fields` describes for the spec's head size and positions.
pub(super) fn rotate<'a>(spec: &mut ModelSpec, fields: impl FnOnce(usize, usize) -> RotaryFields<'a>) {
    let (rotary, positions) = fields(spec.network.main.heads.head_dim, spec.positions.unwrap_or(1)).read();
    spec.network.main.rotaries.push(rotary);
    spec.positions = Some(positions);
}

/// All of Llama but the rotary that its layers use.
pub(super) fn unrotated(config: &Config, biases: Biases) -> ModelSpec {
    let (vocabulary, width) = (config.size("vocab_size", 32_000), config.size("hidden_size", 4096));
    let (inner, queries) = (config.size("intermediate_size", 11_008), config.size("num_attention_heads", 32));
    let size = config.size("head_dim", (width / queries).max(1));
    let heads = heads(config, queries, config.size("num_key_value_heads", queries), size);
    let (eps, activation) = (config.or("rms_norm_eps", 1e-6), activation(config, "hidden_act", "silu"));

    let layer = |index: usize| {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let project = |module: &str, count: usize| {
            Linear::new(&at(module), count * heads.head_dim, width, biases.attention_input)
        };
        let input = project("self_attn.q_proj", queries)
            .beside(project("self_attn.k_proj", heads.num_kv_heads))
            .beside(project("self_attn.v_proj", heads.num_kv_heads));
        let output = Linear::new(&at("self_attn.o_proj"), width, queries * heads.head_dim, biases.attention_output);
        let attention =
            SelfAttention { rotary: Some(0), ..SelfAttention::new(input, scores(heads, Mask::Causal), output) };
        let widen = |module: &str| Linear::new(&at(module), inner, width, biases.feed_forward);
        let down = Linear::new(&at("mlp.down_proj"), width, inner, biases.feed_forward);
        let dense = Dense { up: widen("mlp.gate_proj").gating(widen("mlp.up_proj")), down };
        let norm = |module: &str| VectorSlot::rms_norm(&at(module), width, eps);
        Layer {
            attention: Sublayer::new(norm("input_layernorm"), attention),
            cross_attention: None,
            feed_forward: Sublayer::new(norm("post_attention_layernorm"), FeedForward::Dense(dense)),
        }
    };
    let decoder = Stack {
        embedding: Embedding::new(MatrixSlot::table("model.embed_tokens", vocabulary, width)),
        heads,
        rotaries: Vec::new(),
        layout: LayerLayout::PreNorm,
        activation,
        layers: (0..config.layers("num_hidden_layers", 32)).map(layer).collect(),
        final_norm: Some(VectorSlot::rms_norm("model.norm", width, eps)),
    };
    let positions = Some(config.length("max_position_embeddings", 2048));
    ModelSpec { positions, ..ModelSpec::new("model.", None, decoder, tied(config, false, &["model.embed_tokens"])) }
}
