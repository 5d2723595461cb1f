use penstock_ops::{Attention, Mask, Norm};
use serde_json::json;

use super::classes::{CLASSIFIER, is_saved_as};
use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads, tied};
use super::heads::with_classification_head;
use crate::config::Config;
use crate::spec::{
    Absent, CrossAttention, DecoderStart, Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, Part, Positions,
    SelfAttention, Sublayer, VectorSlot,
};

/// No config field sets the layer norms' epsilon.
const EPS: f32 = 1e-5;
/// The first two rows of a learned table of positions are never used.
const OFFSET: usize = 2;

pub(super) fn bart(config: &Config) -> ModelSpec {
    let spec = both_sides(config, |side| side.learned_positions(side.stack()));
    with_head(config, spec, || DecoderStart::Token(config.or("decoder_start_token_id", 2)))
}

/// mBART is BART with its norms before the sublayers.
pub(super) fn mbart(config: &Config) -> ModelSpec {
    let spec = both_sides(config, |side| side.with_pre_norm(side.learned_positions(side.stack())));
    with_head(config, spec, || DecoderStart::Language { pad: config.or("pad_token_id", 1) })
}

/// `start` gives the decoder's first token, if the model is a classifier.
fn with_head(config: &Config, spec: ModelSpec, start: impl FnOnce() -> DecoderStart) -> ModelSpec {
    match is_saved_as(config, CLASSIFIER) {
        true => with_classification_head(&config.with_defaults(json!({"eos_token_id": 2})), spec, start()),
        false => with_logit_bias(spec),
    }
}

/// Builds an encoder-decoder, with `stack` called for each side.
pub(super) fn both_sides(config: &Config, stack: impl Fn(&Side) -> Stack) -> ModelSpec {
    both_sides_under("model.", config, stack)
}

pub(super) fn both_sides_under(prefix: &'static str, config: &Config, stack: impl Fn(&Side) -> Stack) -> ModelSpec {
    let config =
        &config.with_aliases(&[("hidden_size", "d_model"), ("num_attention_heads", "encoder_attention_heads")]);
    let (hidden_size, positions) = (config.size("d_model", 1024), config.size("max_position_embeddings", 1024));
    let [encoder, decoder] =
        ["encoder", "decoder"].map(|name| stack(&Side { config, prefix, name, hidden_size, positions }));
    let tables = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"].map(|module| format!("{prefix}{module}"));
    let tied = tied(config, true, &tables.each_ref().map(String::as_str));
    ModelSpec { positions: Some(positions), ..ModelSpec::new(prefix, Some(encoder), decoder, tied) }
}

pub(super) fn with_logit_bias(mut spec: ModelSpec) -> ModelSpec {
    if let Some(head) = spec.network.head.tokens_mut() {
        let bias = Part::new("final_logits_bias", [1, head.weights.outputs()]);
        head.bias = Some(VectorSlot(vec![Part { absent: Some(Absent::Zeros), ..bias }]));
    }
    spec
}

/// The encoder or the decoder.
pub(super) struct Side<'a> {
    config: &'a Config,
    prefix: &'static str,
    pub(super) name: &'static str,
    pub(super) hidden_size: usize,
    pub(super) positions: usize,
}

impl Side<'_> {
    pub(super) fn at(&self, module: &str) -> String {
        format!("{}{}.{module}", self.prefix, self.name)
    }

    pub(super) fn norm(&self, module: &str) -> Norm<VectorSlot> {
        VectorSlot::layer_norm(&self.at(module), self.hidden_size, EPS)
    }

    /// Builds a post-norm stack that has no position embeddings yet.
    pub(super) fn stack(&self) -> Stack {
        let Self { config, name, hidden_size, .. } = *self;
        let intermediate_size = config.size(&format!("{name}_ffn_dim"), 4096);
        let heads = even_heads(config, &format!("{name}_attention_heads"), 16, hidden_size);
        let mask = if name == "decoder" { Mask::Causal } else { Mask::Full };

        let layer = |index: usize| {
            let linear = |module: &str, outputs, inputs| {
                Linear::new(&self.at(&format!("layers.{index}.{module}")), outputs, inputs, true)
            };
            let square = |module: &str| linear(module, hidden_size, hidden_size);
            let input = square("self_attn.q_proj")
                .fused_with(square("self_attn.k_proj"))
                .fused_with(square("self_attn.v_proj"));
            let attention = SelfAttention::new(input, Attention::new(heads, mask), square("self_attn.out_proj"));
            let cross_attention = (mask == Mask::Causal).then(|| CrossAttention {
                queries: square("encoder_attn.q_proj"),
                source: square("encoder_attn.k_proj").fused_with(square("encoder_attn.v_proj")),
                scores: Attention::new(heads, Mask::Full),
                output: square("encoder_attn.out_proj"),
            });
            let dense = Dense::new(
                linear("fc1", intermediate_size, hidden_size),
                linear("fc2", hidden_size, intermediate_size),
            );
            let norm = |module: &str| self.norm(&format!("layers.{index}.{module}"));
            Layer {
                mixer: Sublayer::new(norm("self_attn_layer_norm"), Mixer::Attention(attention)),
                cross_attention: cross_attention.map(|body| Sublayer::new(norm("encoder_attn_layer_norm"), body)),
                feed_forward: Sublayer::new(norm("final_layer_norm"), FeedForward::Dense(dense)),
            }
        };
        let tokens = MatrixSlot::table(&self.at("embed_tokens"), config.size("vocab_size", 50_265), hidden_size);
        let scale = if config.or("scale_embedding", false) { (hidden_size as f32).sqrt() } else { 1.0 };
        Stack {
            embedding: Embedding { scale, ..Embedding::new(tokens) },
            rotaries: Vec::new(),
            layout: LayerLayout::PostNorm,
            activation: activation(config, "activation_function", "gelu"),
            layers: (0..config.layers(&format!("{name}_layers"), 12)).map(layer).collect(),
            final_norm: None,
            hyper: None,
        }
    }

    fn learned_positions(&self, mut stack: Stack) -> Stack {
        let table = MatrixSlot::table(&self.at("embed_positions"), self.positions + OFFSET, self.hidden_size);
        stack.embedding.positions = Some(Positions { table, offset: OFFSET as u32, pad: None });
        stack.embedding.norm = Some(self.norm("layernorm_embedding"));
        stack
    }

    pub(super) fn with_pre_norm(&self, stack: Stack) -> Stack {
        Stack { layout: LayerLayout::PreNorm, final_norm: Some(self.norm("layer_norm")), ..stack }
    }
}
