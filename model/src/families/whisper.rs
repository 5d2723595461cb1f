use super::bart::{Side, both_sides};
use super::common::{Linear, Stack, edited};
use crate::config::Config;
use crate::spec::{Absent, Embedding, MatrixSlot, ModelSpec, Part, Positions, STEM_KERNEL, Stem, VectorSlot};

/// Whisper is a pre-norm BART whose encoder reads a spectrogram through two convolutions.
pub(super) fn whisper(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(serde_json::json!({
        "d_model": 384, "vocab_size": 51_865,
        "encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536,
        "decoder_layers": 4, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536,
    }));
    let (heard, written) = (config.size("max_source_positions", 1500), config.size("max_target_positions", 448));
    let mut spec = both_sides(config, |side| {
        let table = |rows| MatrixSlot::table(&side.at("embed_positions"), rows, side.hidden_size);
        let stack = side.with_pre_norm(without_key_biases(&side.stack()));
        let embedding = match side.name {
            "encoder" => Embedding { stem: Some(stem(config, side)), ..Embedding::new(table(heard)) },
            // Transformers reads `scale_embedding`, and never applies it.
            _ => Embedding {
                positions: Some(Positions { table: table(written), offset: 0, pad: None }),
                scale: 1.0,
                ..stack.embedding
            },
        };
        Stack { embedding, ..stack }
    });
    let head = "proj_out.weight";
    spec.network.head.tokens_mut().expect("it generates").weights.parts[0].name = head.into();
    let tied = ["model.decoder.embed_tokens.weight", head].into_iter().map(String::from);
    spec.tied = tied.take(if config.or("tie_word_embeddings", true) { 2 } else { 1 }).collect();
    ModelSpec { positions: Some(written), source_positions: Some(heard), ..spec }
}

fn without_key_biases(stack: &Stack) -> Stack {
    edited(stack, |part| {
        if part.name.ends_with("k_proj.bias") {
            *part = Part { absent: Some(Absent::Zeros), ..Part::new("", part.shape.clone()) };
        }
    })
}

fn stem(config: &Config, side: &Side) -> Stem<MatrixSlot, VectorSlot> {
    let convolution = |module: &str, channels: usize| {
        let mut linear = Linear::new(&side.at(module), side.hidden_size, channels, true);
        linear.weights.parts[0].shape.push(STEM_KERNEL);
        linear
    };
    let mel_bins = config.size("num_mel_bins", 80);
    Stem { mel_bins, first: convolution("conv1", mel_bins), second: convolution("conv2", side.hidden_size) }
}
