use serde_json::json;

use super::common::{set_sliding_window, sliding_layers};
use super::llama::{Biases, with_rope};
use super::moe::{Moe, Saved};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, QueryScale};

/// Mistral is Llama with a window.
pub(super) fn mistral(config: &Config) -> ModelSpec {
    windowed(&config.with_defaults(json!({"sliding_window": 4096})))
}

/// Ministral 3 is Mistral with queries that are scaled up past the length that it was trained on.
pub(super) fn ministral3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 131_072, "intermediate_size": 14_336, "num_hidden_layers": 34, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    }));
    let mut spec = with_rope(config, Biases::default());
    set_sliding_window(config, &mut spec, |_| true);
    let query_scale = RopeConfig::section(config).and_then(|rope| {
        let period = rope.length("original_max_position_embeddings", config.length("max_position_embeddings", 1));
        Some(QueryScale { beta: rope.optional("llama_4_scaling_beta")?, period: period as u32, offset: 0 })
    });
    spec.network.main.attentions_mut().for_each(|(_, attention)| attention.query_scale = query_scale);
    spec
}

/// Mixtral is Mistral with a mixture of experts for each feed-forward.
pub(super) fn mixtral(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6}));
    let mut spec = windowed(config);
    let experts = Moe::count(config, "num_experts", 8, spec.network.main.layers.len());
    let moe = mixtral_moe(config, &spec, experts, config.count("num_experts_per_tok", 2, experts));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        layer.feed_forward.body = moe.build(&format!("model.layers.{index}.block_sparse_moe")).into();
    }
    spec
}

pub(super) fn mixtral_moe(config: &Config, spec: &ModelSpec, experts: usize, top_k: usize) -> Moe {
    let plain = Moe::new(experts, top_k, spec.hidden_size(), config.size("intermediate_size", 14_336));
    Moe { saved: Saved::Apart(&["w1", "w3", "w2"]), renamed: Some([".block_sparse_moe.", ".mlp."]), ..plain }
}

fn windowed(config: &Config) -> ModelSpec {
    let defaults = json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072});
    let config = &config.with_defaults(defaults);
    let mut spec = with_rope(config, Biases::default());
    let slides = sliding_layers(config, &spec, |_| true);
    set_sliding_window(config, &mut spec, |index| slides[index]);
    spec
}
