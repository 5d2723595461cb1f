use penstock_ops::{Activation, Alibi, Attention, Mask, Norm};

use super::common::{Dense, FeedForward, Layer, Linear, Stack, even_heads, tied};
use crate::config::Config;
use crate::spec::{
    Absent, Embedding, Heads, LayerLayout, MatrixSlot, Mixer, ModelSpec, SelfAttention, Sublayer, VectorSlot,
};

/// BLOOM has ALiBi in place of position embeddings, so nothing limits its context, and it normalizes its embeddings.
pub(super) fn bloom(config: &Config) -> ModelSpec {
    let aliases = [("n_embed", "hidden_size"), ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer")];
    let config = &config.with_aliases(&aliases);
    if config.or("slow_but_exact", false) && config.or("pretraining_tp", 1) > 1 {
        config.unsupported(
            "slow_but_exact",
            "Set it to false: with it, transformers leaves two biases out of each layer.",
        );
    }
    let hidden_size = config.size("hidden_size", 64);
    let sizes = Sizes {
        vocab_size: config.size("vocab_size", 250_880),
        hidden_size,
        intermediate_size: 4 * hidden_size,
        layers: config.layers("n_layer", 2),
        heads: even_heads(config, "n_head", 8, hidden_size),
    };
    let mut spec = sizes.build(config, true, ["input_layernorm", "post_attention_layernorm"]);
    let stack = &mut spec.network.main;
    stack.embedding.norm = Some(sizes.norm(config, "transformer.word_embeddings_layernorm"));
    stack.attentions_mut().for_each(|(_, attention)| attention.scores.alibi = Some(alibi(sizes.heads)));
    if config.or("apply_residual_connection_post_layernorm", false) {
        stack.layout = LayerLayout::NormedResidual;
    }
    spec
}

pub(super) fn alibi(heads: Heads) -> Alibi<VectorSlot> {
    Alibi { slopes: VectorSlot::constant(Absent::AlibiSlopes, heads.num_heads), scale: 1.0, rounds_to_bfloat16: false }
}

/// The sizes of a model with BLOOM's modules, which Falcon has too.
pub(super) struct Sizes {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: Heads,
}

impl Sizes {
    fn norm(&self, config: &Config, module: &str) -> Norm<VectorSlot> {
        VectorSlot::layer_norm(module, self.hidden_size, config.or("layer_norm_epsilon", 1e-5))
    }

    /// Builds a pre-norm decoder that knows no positions. `norms` are those of attention and of the feed-forward.
    pub(super) fn build(&self, config: &Config, bias: bool, norms: [&str; 2]) -> ModelSpec {
        let Self { vocab_size, hidden_size, intermediate_size, layers, heads } = *self;
        let layer = |index: usize| {
            let at = |module: &str| format!("transformer.h.{index}.{module}");
            let linear = |module: &str, outputs: usize, inputs: usize| Linear::new(&at(module), outputs, inputs, bias);
            let input = linear("self_attention.query_key_value", hidden_size + heads.kv_width(), hidden_size);
            let output = linear("self_attention.dense", hidden_size, hidden_size);
            let attention = SelfAttention::new(input.deinterleaved(heads), Attention::new(heads, Mask::Causal), output);
            let up = linear("mlp.dense_h_to_4h", intermediate_size, hidden_size);
            let dense = Dense::new(up, linear("mlp.dense_4h_to_h", hidden_size, intermediate_size));
            Layer {
                mixer: Sublayer::new(self.norm(config, &at(norms[0])), Mixer::Attention(attention)),
                cross_attention: None,
                feed_forward: Sublayer::new(self.norm(config, &at(norms[1])), FeedForward::Dense(dense)),
            }
        };
        let decoder = Stack {
            embedding: Embedding::new(MatrixSlot::table("transformer.word_embeddings", vocab_size, hidden_size)),
            rotaries: Vec::new(),
            layout: LayerLayout::PreNorm,
            activation: Activation::GeluTanh,
            layers: (0..layers).map(layer).collect(),
            final_norm: Some(self.norm(config, "transformer.ln_f")),
            hyper: None,
        };
        ModelSpec::new("transformer.", None, decoder, tied(config, true, &["transformer.word_embeddings"]))
    }
}
