use penstock_ops::Routing;
use serde_json::json;

use super::common::{Moe, layer_types, set_sliding_window};
use super::llama::{Biases, with_rope};
use crate::config::Config;
use crate::spec::ModelSpec;

/// Mistral is Llama with a window.
pub(super) fn mistral(config: &Config) -> ModelSpec {
    windowed(&config.with_defaults(json!({"sliding_window": 4096})))
}

/// Mixtral is Mistral with a mixture of experts for each feed-forward.
pub(super) fn mixtral(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6}));
    let mut spec = windowed(config);
    let (hidden_size, experts) = (spec.hidden_size(), Moe::count(config, &spec, 8));
    let moe = Moe {
        module: "block_sparse_moe",
        projections: ["w1", "w3", "w2"],
        experts,
        intermediate_size: config.size("intermediate_size", 14_336),
        routing: Routing { top_k: config.count("num_experts_per_tok", 2, experts), normalize: true },
    };
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        layer.feed_forward.body = moe.feed_forward(index, hidden_size);
    }
    spec
}

fn windowed(config: &Config) -> ModelSpec {
    let defaults = json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072});
    let config = &config.with_defaults(defaults);
    let mut spec = with_rope(config, Biases::default());
    let slides = layer_types(config, &spec, |_| true);
    set_sliding_window(config, &mut spec, |index| slides[index]);
    spec
}
