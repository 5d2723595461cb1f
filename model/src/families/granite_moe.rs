//! The feed-forwards of Granite's mixtures of experts.

use super::common::{Dense, Linear};
use super::moe::{Moe, Saved, Stacking};
use crate::config::Config;
use crate::spec::View;

/// Its module is `block_sparse_moe`.
pub(super) fn experts(config: &Config, hidden_size: usize, layers: usize) -> Moe {
    let experts = Moe::count(config, "num_local_experts", 8, layers);
    let (top_k, inner) = (config.count("num_experts_per_tok", 2, experts), config.size("intermediate_size", 11_008));
    Moe {
        router: "router.layer",
        renamed: Some([".router.layer", ".router"]),
        saved: Saved::Stacked(["input_linear.weight", "output_linear.weight"], Stacking::Plain),
        ..Moe::new(experts, top_k, hidden_size, inner)
    }
}

pub(super) fn shared_mlp(layer: usize, hidden_size: usize, inner: usize) -> Dense {
    let at = |name: &str| format!("model.layers.{layer}.shared_mlp.{name}");
    let [gate, up] = [0..inner, inner..2 * inner].map(|half| {
        let mut both = Linear::new(&at("input_linear"), 2 * inner, hidden_size, false);
        both.weights.parts[0].views.push(View::Range(half));
        both
    });
    Dense::new(gate.gating(up), Linear::new(&at("output_linear"), hidden_size, inner, false))
}
