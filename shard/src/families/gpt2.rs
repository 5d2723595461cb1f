use penstock_kernels::Mask;
use penstock_protocol::LoadError;

use super::{Linear, activation, even_heads, scores, tied};
use crate::Config;
use crate::spec::{
    Embedding, FeedForward, Layer, MatrixSlot, ModelSpec, Network, Part, Positions, SelfAttention, Stack, Sublayer,
    VectorSlot, View, Wiring,
};

pub(super) fn gpt2(config: &Config) -> Result<ModelSpec, LoadError> {
    let (vocabulary, width) = (config.size("vocab_size", 50_257)?, config.size("n_embd", 768)?);
    let (inner, positions) = (config.size("n_inner", 4 * width)?, config.size("n_positions", 1024)?);
    let heads = even_heads(config, "n_head", 12, width)?;
    let eps = config.or("layer_norm_epsilon", 1e-5)?;
    let activation = activation(config, "activation_function", "gelu_new")?;
    let scale_by_size = config.or("scale_attn_weights", true)?;
    let scale_by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;

    let layer = |index: usize| {
        let at = |module: &str| format!("transformer.h.{index}.{module}");
        let mut scores = scores(heads, Mask::Causal);
        scores.scale = if scale_by_size { scores.scale } else { 1.0 };
        scores.scale /= if scale_by_depth { (index + 1) as f32 } else { 1.0 };
        let attention = SelfAttention {
            input: conv1d(&at("attn.c_attn"), 3 * width, width),
            rotary: None,
            scores,
            output: conv1d(&at("attn.c_proj"), width, width),
        };
        let (up, down) = (conv1d(&at("mlp.c_fc"), inner, width), conv1d(&at("mlp.c_proj"), width, inner));
        let norm = |module: &str| VectorSlot::layer_norm(&at(module), width, eps);
        Layer {
            attention: Sublayer { norm: norm("ln_1"), body: attention },
            cross_attention: None,
            feed_forward: Sublayer { norm: norm("ln_2"), body: FeedForward { up, activation, down } },
        }
    };
    let decoder = Stack {
        embedding: Embedding {
            tokens: MatrixSlot::table("transformer.wte", vocabulary, width),
            scale: 1.0,
            positions: Some(Positions { table: MatrixSlot::table("transformer.wpe", positions, width), offset: 0 }),
            norm: None,
        },
        heads,
        rotaries: Vec::new(),
        wiring: Wiring::NormBefore,
        layers: (0..config.layers("n_layer", 12)?).map(layer).collect(),
        final_norm: Some(VectorSlot::layer_norm("transformer.ln_f", width, eps)),
    };
    Ok(ModelSpec {
        network: Network { encoder: None, decoder, head: Linear::new("lm_head", vocabulary, width, false) },
        base_prefix: "transformer.",
        tied: tied(config, true, &["transformer.wte"])?,
        positions: Some(positions),
        overflows_float16: false,
    })
}

/// GPT-2's linear layer, which stores its weights as `[inputs, outputs]`.
fn conv1d(module: &str, outputs: usize, inputs: usize) -> Linear {
    let mut linear = Linear::new(module, outputs, inputs, true);
    linear.weights.parts = vec![Part::new(format!("{module}.weight"), [inputs, outputs]).viewed(View::Transposed)];
    linear
}
