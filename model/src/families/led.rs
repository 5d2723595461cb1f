use penstock_ops::Mask;
use serde_json::Value;

use super::bart::{both_sides_under, with_logit_bias};
use super::common::{Stack, renamed};
use crate::config::Config;
use crate::spec::{MatrixSlot, ModelSpec, Positions};

const ENCODER_MODULES: &[[&str; 2]] = &[
    ["self_attn.q_proj", "self_attn.longformer_self_attn.query"],
    ["self_attn.k_proj", "self_attn.longformer_self_attn.key"],
    ["self_attn.v_proj", "self_attn.longformer_self_attn.value"],
    ["self_attn.out_proj", "self_attn.output"],
];

/// The Longformer Encoder-Decoder (LED) is BART with a sliding window in its encoder, and more positions there. No token
/// has global attention, as in transformers without a `global_attention_mask`.
pub(super) fn led(config: &Config) -> ModelSpec {
    let sources = config.size("max_encoder_position_embeddings", 16_384);
    let targets = config.size("max_decoder_position_embeddings", 1024);
    let spec = both_sides_under("led.", config, |side| {
        let (mut stack, positions) = match side.name {
            "encoder" => (with_windows(config, renamed(&side.stack(), ENCODER_MODULES)), sources),
            _ => (side.stack(), targets),
        };
        let table = MatrixSlot::table(&side.at("embed_positions"), positions, side.hidden_size);
        stack.embedding.positions = Some(Positions { table, offset: 0, pad: None });
        stack.embedding.norm = Some(side.norm("layernorm_embedding"));
        // Configs that were converted from BART's keep `scale_embedding`, which LED does not read.
        stack.embedding.scale = 1.0;
        stack
    });
    with_logit_bias(ModelSpec { positions: Some(targets), source_positions: Some(sources), ..spec })
}

fn with_windows(config: &Config, mut encoder: Stack) -> Stack {
    const FIELD: &str = "attention_window";
    let layers = encoder.layers.len();
    let windows: Vec<usize> = match config.peek(FIELD) {
        Some(Value::Array(_)) => config.or(FIELD, Vec::new()),
        _ => vec![config.or(FIELD, 512); layers],
    };
    if windows.len() != layers || windows.iter().any(|&window| window == 0 || window % 2 == 1) {
        config
            .invalid(FIELD, &format!("it must be an even number above 0, or list one for each of the {layers} layers"));
    }
    for ((_, attention), window) in encoder.attentions_mut().zip(windows) {
        attention.scores.mask = Mask::Band { before: window / 2, after: window / 2 };
    }
    encoder
}
