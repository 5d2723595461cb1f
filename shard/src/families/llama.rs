use penstock_kernels::Mask;
use penstock_protocol::LoadError;

use super::rotary::rotary;
use super::{Linear, activation, scores, tied};
use crate::Config;
use crate::spec::{
    Embedding, FeedForward, Heads, Layer, MatrixSlot, ModelSpec, Network, SelfAttention, Stack, Sublayer, VectorSlot,
    Wiring,
};

pub(super) fn llama(config: &Config) -> Result<ModelSpec, LoadError> {
    let (vocabulary, width) = (config.size("vocab_size", 32_000)?, config.size("hidden_size", 4096)?);
    let inner = config.size("intermediate_size", 11_008)?;
    let queries = config.size("num_attention_heads", 32)?;
    let (cached, size) = (config.size("num_key_value_heads", queries)?, config.size("head_dim", width / queries)?);
    let heads = Heads { queries, cached, size };
    let (attention_bias, mlp_bias) = (config.or("attention_bias", false)?, config.or("mlp_bias", false)?);
    let (eps, activation) = (config.or("rms_norm_eps", 1e-6)?, activation(config, "hidden_act", "silu")?);

    let layer = |index: usize| {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let project = |module: &str, heads: usize| Linear::new(&at(module), heads * size, width, attention_bias);
        let widen = |module: &str| Linear::new(&at(module), inner, width, mlp_bias);
        let attention = SelfAttention {
            input: project("self_attn.q_proj", queries)
                .beside(project("self_attn.k_proj", cached))
                .beside(project("self_attn.v_proj", cached)),
            rotary: Some(0),
            scores: scores(heads, Mask::Causal),
            output: Linear::new(&at("self_attn.o_proj"), width, queries * size, attention_bias),
        };
        let feed_forward = FeedForward {
            up: widen("mlp.gate_proj").gating(widen("mlp.up_proj")),
            activation,
            down: Linear::new(&at("mlp.down_proj"), width, inner, mlp_bias),
        };
        let norm = |module: &str| VectorSlot::rms_norm(&at(module), width, eps);
        Layer {
            attention: Sublayer { norm: norm("input_layernorm"), body: attention },
            cross_attention: None,
            feed_forward: Sublayer { norm: norm("post_attention_layernorm"), body: feed_forward },
        }
    };
    let tokens = MatrixSlot::table("model.embed_tokens", vocabulary, width);
    let decoder = Stack {
        embedding: Embedding { tokens, scale: 1.0, positions: None, norm: None },
        heads,
        rotaries: vec![rotary(config, size)?],
        wiring: Wiring::NormBefore,
        layers: (0..config.layers("num_hidden_layers", 32)?).map(layer).collect(),
        final_norm: Some(VectorSlot::rms_norm("model.norm", width, eps)),
    };
    Ok(ModelSpec {
        network: Network { encoder: None, decoder, head: Linear::new("lm_head", vocabulary, width, false) },
        base_prefix: "model.",
        tied: tied(config, false, &["model.embed_tokens"])?,
        positions: Some(config.size("max_position_embeddings", 2048)?),
        overflows_float16: false,
    })
}
