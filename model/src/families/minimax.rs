use penstock_ops::Scoring;
use serde_json::json;

use super::llama::{Biases, add_rope, without_rope};
use super::mistral::mixtral_moe;
use super::moe::Moe;
use super::qwen::add_projection_norms;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::ModelSpec;

/// MiniMax-M2 is Mixtral with QK-norm over whole projections, RoPE on a part of each head, and sigmoid routing.
pub(super) fn minimax_m2(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 200_064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196_608,
        "rope_theta": 5e6,
    }));
    let mut spec = without_rope(config, Biases::default());
    add_rope(&mut spec, |size, positions| {
        let share = config.size("rotary_dim", size) as f64 / size as f64;
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", share)
    });
    add_projection_norms(config, &mut spec);
    let experts = Moe::count(config, "num_experts", 256, spec.network.main.layers.len());
    let mut moe = mixtral_moe(config, &spec, experts, config.count("num_experts_per_tok", 8, experts));
    (moe.routing.scoring, moe.choice_bias) = (Scoring::Sigmoid, Some("e_score_correction_bias"));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        layer.feed_forward.body = moe.build(&format!("model.layers.{index}.block_sparse_moe")).into();
    }
    spec
}
