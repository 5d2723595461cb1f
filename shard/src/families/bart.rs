use penstock_kernels::Mask;
use penstock_protocol::LoadError;

use super::{Linear, activation, even_heads, scores, tied};
use crate::Config;
use crate::spec::{
    CrossAttention, Embedding, FeedForward, Layer, MatrixSlot, ModelSpec, Network, Part, Positions, SelfAttention,
    Stack, Sublayer, VectorSlot, Wiring,
};

/// No config field sets it.
const EPS: f32 = 1e-5;
/// The first two rows of a table of positions are never used.
const OFFSET: usize = 2;

pub(super) fn bart(config: &Config) -> Result<ModelSpec, LoadError> {
    let (encoder, decoder) = (stack(config, "encoder", Mask::Full)?, stack(config, "decoder", Mask::Causal)?);
    let (vocabulary, width) = (decoder.embedding.tokens.outputs(), decoder.embedding.tokens.inputs());
    let bias = Part { zero_if_missing: true, ..Part::new("final_logits_bias", [1, vocabulary]) };
    let head = Linear { bias: Some(VectorSlot(vec![bias])), ..Linear::new("lm_head", vocabulary, width, false) };
    Ok(ModelSpec {
        network: Network { encoder: Some(encoder), decoder, head },
        base_prefix: "model.",
        tied: tied(config, true, &["model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens"])?,
        positions: Some(config.size("max_position_embeddings", 1024)?),
        overflows_float16: false,
    })
}

fn stack(config: &Config, side: &str, mask: Mask) -> Result<Stack<MatrixSlot, VectorSlot>, LoadError> {
    let (vocabulary, width) = (config.size("vocab_size", 50_265)?, config.size("d_model", 1024)?);
    let inner = config.size(&format!("{side}_ffn_dim"), 4096)?;
    let heads = even_heads(config, &format!("{side}_attention_heads"), 16, width)?;
    let activation = activation(config, "activation_function", "gelu")?;

    let layer = |index: usize| {
        let at = |module: &str| format!("model.{side}.layers.{index}.{module}");
        let square = |module: &str| Linear::new(&at(module), width, width, true);
        let attention = SelfAttention {
            input: square("self_attn.q_proj").beside(square("self_attn.k_proj")).beside(square("self_attn.v_proj")),
            rotary: None,
            scores: scores(heads, mask),
            output: square("self_attn.out_proj"),
        };
        let cross_attention = (mask == Mask::Causal).then(|| CrossAttention {
            queries: square("encoder_attn.q_proj"),
            source: square("encoder_attn.k_proj").beside(square("encoder_attn.v_proj")),
            scores: scores(heads, Mask::Full),
            output: square("encoder_attn.out_proj"),
        });
        let (up, down) = (Linear::new(&at("fc1"), inner, width, true), Linear::new(&at("fc2"), width, inner, true));
        let norm = |module: &str| VectorSlot::layer_norm(&at(module), width, EPS);
        Layer {
            attention: Sublayer { norm: norm("self_attn_layer_norm"), body: attention },
            cross_attention: cross_attention.map(|body| Sublayer { norm: norm("encoder_attn_layer_norm"), body }),
            feed_forward: Sublayer { norm: norm("final_layer_norm"), body: FeedForward { up, activation, down } },
        }
    };
    let rows = config.size("max_position_embeddings", 1024)? + OFFSET;
    let table = MatrixSlot::table(&format!("model.{side}.embed_positions"), rows, width);
    Ok(Stack {
        embedding: Embedding {
            tokens: MatrixSlot::table(&format!("model.{side}.embed_tokens"), vocabulary, width),
            scale: if config.or("scale_embedding", false)? { (width as f32).sqrt() } else { 1.0 },
            positions: Some(Positions { table, offset: OFFSET as u32 }),
            norm: Some(VectorSlot::layer_norm(&format!("model.{side}.layernorm_embedding"), width, EPS)),
        },
        heads,
        rotaries: Vec::new(),
        wiring: Wiring::NormAfter,
        layers: (0..config.layers(&format!("{side}_layers"), 12)?).map(layer).collect(),
        final_norm: None,
    })
}
