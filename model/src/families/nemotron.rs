use serde_json::json;

use super::common::{Dense, FeedForward, Linear, activation, listed_layer_types, tied};
use super::llama::{Biases, without_rope};
use super::moe::{Moe, Saved};
use super::recurrent::{Mamba2, Mixer, kernel_size, scan_heads};
use crate::config::Config;
use crate::spec::{self, MatrixSlot, ModelSpec, Sublayer, VectorSlot};

/// Each type of layer, and its letter in `hybrid_override_pattern`.
const LAYER_TYPES: [(&str, char); 4] = [("linear_attention", 'M'), ("moe", 'E'), ("full_attention", '*'), ("mlp", '-')];

/// A layer of Nemotron-H is one sublayer: Mamba-2, attention without positions, an ungated MLP, or ungated experts.
pub(super) fn nemotron_h(config: &Config) -> ModelSpec {
    let aliases = [
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_dt_limit", "time_step_limit"),
        ("mamba_conv_bias", "use_conv_bias"),
        ("layer_types", "layers_block_type"),
    ];
    let mut config = config.with_aliases(&aliases).with_defaults(json!({
        "vocab_size": 131_072, "intermediate_size": 21_504, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
        "moe_intermediate_size": 7688, "routed_scaling_factor": 1.0,
    }));
    let types = layer_types(&config);
    config.set("num_hidden_layers", types.len());
    config.set("hidden_act", "silu");
    let (config, mut spec) = (&config, without_rope(&config, Biases::default()));
    let (width, eps, bias) = (spec.hidden_size(), config.or("layer_norm_epsilon", 1e-5), config.or("mlp_bias", false));
    let fields = [("n_groups", 8), ("mamba_num_heads", 128), ("ssm_state_size", 128)];
    let mamba = Mamba2 {
        hidden_size: width,
        heads: scan_heads(config, fields, config.size("mamba_head_dim", 64)),
        taps: kernel_size(config, "conv_kernel", 4),
        eps,
        activation: activation(config, "mamba_hidden_act", "silu"),
        projection_bias: config.or("use_bias", false),
        convolution_bias: config.or("use_conv_bias", true),
        dt_limits: Mamba2::dt_limits(config),
    };
    let mlp = |module: &str, inner: usize| {
        Dense::new(
            Linear::new(&format!("{module}.up_proj"), inner, width, bias),
            Linear::new(&format!("{module}.down_proj"), width, inner, bias),
        )
    };
    let experts = |module: &str| {
        let latent_size = config.has("moe_latent_size").then(|| config.size("moe_latent_size", 1));
        let routed = Moe::deepseek(config, width, types.iter().filter(|&&kind| kind == "moe").count());
        let latent =
            |name: &str, outputs, inputs| Linear::new(&format!("{module}.{name}_latent_proj"), outputs, inputs, bias);
        spec::Moe {
            shared: Some(mlp(
                &format!("{module}.shared_experts"),
                config.size("moe_shared_expert_intermediate_size", 7688),
            )),
            latent: latent_size.map(|size| [latent("fc1", size, width), latent("fc2", width, size)]),
            ..Moe { saved: Saved::Apart(&["up_proj", "down_proj"]), latent_size, ..routed }.build(module)
        }
    };

    let stack = &mut spec.network.main;
    for (index, (layer, &kind)) in stack.layers.iter_mut().zip(&types).enumerate() {
        let module = format!("model.layers.{index}.mixer");
        let norm = VectorSlot::rms_norm(&format!("model.layers.{index}.norm"), width, eps);
        if let Some(attention) = layer.attention_mut() {
            let parts = attention.input.weights.parts.iter_mut().chain(&mut attention.output.weights.parts);
            parts.for_each(|part| part.name = part.name.replace("self_attn", "mixer"));
            attention.rotary = None;
        }
        (layer.feed_forward.norm, layer.feed_forward.body) = (None, FeedForward::Absent);
        match kind {
            "full_attention" => layer.mixer.norm = Some(norm),
            "linear_attention" => layer.mixer = Sublayer::new(norm, mamba.build(&module)),
            _ => {
                let dense = || FeedForward::Dense(mlp(&module, config.size("intermediate_size", 1)));
                layer.feed_forward = Sublayer::new(norm, if kind == "moe" { experts(&module).into() } else { dense() });
                (layer.mixer.norm, layer.mixer.body) = (None, Mixer::Absent);
            }
        }
    }
    stack.activation = activation(config, "mlp_hidden_act", "relu2");
    stack.embedding.tokens = MatrixSlot::table("model.embeddings", stack.embedding.tokens.outputs(), width);
    stack.final_norm = Some(VectorSlot::rms_norm("model.norm_f", width, eps));
    spec.tied = tied(config, false, &["model.embeddings"]);
    spec
}

fn layer_types(config: &Config) -> Vec<&'static str> {
    let names = LAYER_TYPES.map(|(name, _)| name);
    let spelled = || {
        let named = |letter: char| LAYER_TYPES.iter().find(|(_, own)| *own == letter).map(|(name, _)| *name);
        let types: Option<Vec<_>> = config.optional::<String>("hybrid_override_pattern")?.chars().map(named).collect();
        if types.is_none() {
            config.unsupported("hybrid_override_pattern", "It implements M, E, * and -.");
        }
        types
    };
    let types = listed_layer_types(config, "layers_block_type", &names).or_else(spelled);
    if types.as_ref().is_some_and(Vec::is_empty) {
        let field = if config.has("layers_block_type") { "layers_block_type" } else { "hybrid_override_pattern" };
        config.invalid(field, "it must list at least one layer");
    }
    types.filter(|types| !types.is_empty()).unwrap_or(names.into())
}
