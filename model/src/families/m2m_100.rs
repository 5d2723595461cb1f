use serde_json::json;

use super::bart::both_sides;
use crate::config::Config;
use crate::spec::{Absent, MatrixSlot, ModelSpec, Positions};

/// M2M-100 and NLLB are mBART with fairseq's sinusoids for positions, which count from after the pad token's id.
pub(super) fn m2m_100(config: &Config) -> ModelSpec {
    let defaults = json!({"vocab_size": 128_112, "activation_function": "relu", "scale_embedding": true});
    let (config, pad) = (&config.with_defaults(defaults), u32::from(config.or::<u16>("pad_token_id", 1)));
    both_sides(config, |side| {
        let mut table =
            MatrixSlot::table(&side.at("embed_positions"), side.positions + pad as usize + 1, side.hidden_size);
        table.parts[0].absent = Some(Absent::FairseqSinusoids { pad: pad as usize });
        let mut stack = side.with_pre_norm(side.stack());
        stack.embedding.positions = Some(Positions { table, offset: pad + 1, pad: Some(pad) });
        stack
    })
}
