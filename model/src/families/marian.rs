use serde_json::json;

use super::bart::{Side, both_sides, with_logit_bias};
use super::common::{Stack, tied};
use crate::config::Config;
use crate::spec::{Absent, MatrixSlot, ModelSpec, Positions};

/// Marian is BART with sinusoids for positions, and may have a vocabulary for each side.
pub(super) fn marian(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"vocab_size": 58_101}));
    if config.or("share_encoder_decoder_embeddings", true) {
        return with_logit_bias(both_sides(config, with_sinusoids));
    }
    let targets = config.size("decoder_vocab_size", config.size("vocab_size", 1));
    let spec = both_sides(config, |side| {
        let mut stack = with_sinusoids(side);
        if side.name == "decoder" {
            stack.embedding.tokens = MatrixSlot::table(&side.at("embed_tokens"), targets, side.hidden_size);
        }
        stack
    });
    with_logit_bias(ModelSpec { tied: tied(config, true, &["model.decoder.embed_tokens"]), ..spec })
}

/// Pegasus is Marian with its norms before the sublayers.
pub(super) fn pegasus(config: &Config) -> ModelSpec {
    with_logit_bias(both_sides(config, |side| side.with_pre_norm(with_sinusoids(side))))
}

fn with_sinusoids(side: &Side) -> Stack {
    let (mut stack, mut table) =
        (side.stack(), MatrixSlot::table(&side.at("embed_positions"), side.positions, side.hidden_size));
    table.parts[0].absent = Some(Absent::Sinusoids);
    stack.embedding.positions = Some(Positions { table, offset: 0, pad: None });
    stack
}
