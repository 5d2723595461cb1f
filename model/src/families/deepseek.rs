use penstock_ops::RopeStyle;
use serde_json::json;

use super::latent::with_latent_attention;
use super::moe::{Moe, deepseek_moe, gated_mlp};
use crate::config::Config;
use crate::spec::{self, ModelSpec};

/// DeepSeek-V3 is Llama with latent attention, and with a mixture of experts after its first layers.
pub(super) fn deepseek_v3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096,
    }));
    let first = config.or("first_k_dense_replace", 3);
    with_experts(config, 1536, |index| index >= first)
}

/// GLM-4.7-Flash is DeepSeek-V3 at other sizes, and lists which of its layers have experts.
pub(super) fn glm4_moe_lite(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(&[("head_dim", "qk_rope_head_dim")]).with_defaults(json!({
        "vocab_size": 154_880, "hidden_size": 2048, "intermediate_size": 10_240, "num_hidden_layers": 47,
        "num_attention_heads": 20, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "v_head_dim": 256,
        "qk_nope_head_dim": 192, "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1,
    }));
    let types: Option<Vec<String>> = config.optional("mlp_layer_types");
    let layers = config.layers("num_hidden_layers", 47);
    if types
        .as_ref()
        .is_some_and(|types| types.len() != layers || types.iter().any(|it| it != "dense" && it != "sparse"))
    {
        config.invalid("mlp_layer_types", &format!("it must say dense or sparse for each of the {layers} layers"));
    }
    with_experts(config, 768, |index| {
        types.as_ref().and_then(|types| types.get(index)).map_or(index > 0, |kind| kind == "sparse")
    })
}

/// DeepSeek-V2 weights its experts by a softmax over all of them.
pub(super) fn deepseek_v2(config: &Config) -> ModelSpec {
    let config =
        &config.with_aliases(&[("num_experts", "n_routed_experts")]).with_defaults(json!({"vocab_size": 102_400}));
    require(config, "scoring_func", "softmax");
    require(config, "topk_method", "greedy");
    if config.is_on("mlp_bias") {
        config.unsupported("mlp_bias", "It runs this family without biases in its feed-forwards.");
    }
    config.require("num_experts_per_tok");
    let mut spec = with_latent_attention(config, 1536, RopeStyle::GptJ);
    let (hidden_size, layers) = (spec.hidden_size(), &mut spec.network.main.layers);
    let experts = Moe::count(config, "n_routed_experts", 64, layers.len());
    let (top_k, size) = (config.count("num_experts_per_tok", 1, experts), config.size("moe_intermediate_size", 1407));
    let mut routed = Moe { float32_router: true, ..Moe::new(experts, top_k, hidden_size, size) };
    (routed.routing.normalize, routed.routing.scale) = (None, config.or("routed_scaling_factor", 1.0));
    let shared_size = config.size("n_shared_experts", 2) * size;
    for (index, layer) in layers.iter_mut().enumerate().skip(config.or("first_k_dense_replace", 0)) {
        let module = format!("model.layers.{index}.mlp");
        let shared = Some(gated_mlp(&format!("{module}.shared_experts"), hidden_size, shared_size));
        layer.feed_forward.body = spec::Moe { shared, ..routed.build(&module) }.into();
    }
    spec
}

fn with_experts(config: &Config, query_rank: usize, is_sparse: impl Fn(usize) -> bool) -> ModelSpec {
    require(config, "scoring_func", "sigmoid");
    require(config, "topk_method", "noaux_tc");
    let mut config = config.clone();
    config.set("norm_topk_prob", config.unless_off("norm_topk_prob"));
    let style = if config.unless_off("rope_interleave") { RopeStyle::GptJ } else { RopeStyle::Neox };
    let mut spec = with_latent_attention(&config, query_rank, style);
    let moe = deepseek_moe(&config, spec.hidden_size(), spec.network.main.layers.len());
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate().filter(|(index, _)| is_sparse(*index)) {
        layer.feed_forward.body = moe(index);
    }
    spec
}

/// Refuses any other `value` of a field that chooses how the experts are routed.
fn require(config: &Config, field: &str, value: &str) {
    if config.text(field, value) != value {
        config.unsupported(field, &format!("For this family it implements {value}."));
    }
}
