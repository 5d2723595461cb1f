use penstock_ops::{Mask, RopeStyle, Routing, Scoring};
use serde_json::{Value, json};

use super::common::{FeedForward, layer_types};
use super::llama::{Biases, rms_norm_eps, with_rope};
use super::moe::{Moe, STACKED, Saved, Stacking, gated_mlp};
use crate::config::Config;
use crate::spec::{self, ModelSpec, QueryScale, VectorSlot};

/// Llama 4 is Llama with experts. Most layers attend within chunks, and the others see everything and have no RoPE.
pub(super) fn llama4(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 202_048, "hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 48,
        "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 5e5,
    }));
    let mut spec = with_rope(config, Biases::of_attention(config));
    set_attention(config, &mut spec);

    let (hidden_size, layers) = (spec.hidden_size(), &mut spec.network.main.layers);
    let (experts, inner) =
        (Moe::count(config, "num_local_experts", 16, layers.len()), config.size("intermediate_size", 8192));
    let top_k = config.count("num_experts_per_tok", 1, experts);
    let moe = Moe {
        router: "router",
        routing: Routing { scoring: Scoring::Sigmoid, normalize: None, weights_inputs: true, ..Routing::top(top_k) },
        saved: Saved::Stacked(STACKED, Stacking::Transposed),
        ..Moe::new(experts, top_k, hidden_size, inner)
    };
    let (listed, every) = (config.optional::<Vec<usize>>("moe_layers"), config.size("interleave_moe_layer_step", 1));
    let dense_size = config.size("intermediate_size_mlp", 16_384);
    for (index, layer) in layers.iter_mut().enumerate() {
        let module = format!("model.layers.{index}.feed_forward");
        layer.feed_forward.body = if listed.as_ref().map_or((index + 1) % every == 0, |it| it.contains(&index)) {
            let shared = Some(gated_mlp(&format!("{module}.shared_expert"), hidden_size, inner));
            spec::Moe { shared, ..moe.build(&module) }.into()
        } else {
            FeedForward::Dense(gated_mlp(&module, hidden_size, dense_size))
        };
    }
    spec
}

fn set_attention(config: &Config, spec: &mut ModelSpec) {
    let rotates = rope_layers(config, spec.network.main.layers.len());
    let has_chunks = !config.peek("attention_chunk_size").is_some_and(Value::is_null);
    let known @ [full, chunked] = ["full_attention", "chunked_attention"];
    let types = layer_types(config, spec.network.main.layers.len(), &known, |index| {
        if has_chunks && rotates[index] { chunked } else { full }
    });
    if !has_chunks && types.contains(&chunked) {
        config.invalid("attention_chunk_size", "`layer_types` has layers with chunked attention");
    }
    let chunks = has_chunks.then(|| Mask::Chunked(config.length("attention_chunk_size", 8192)));
    // The first configs have a number for this switch.
    let tunes = config.peek("attn_temperature_tuning").and_then(Value::as_u64);
    let query_scale = tunes.map_or_else(|| config.or("attn_temperature_tuning", true), |it| it != 0).then(|| {
        QueryScale { beta: config.or("attn_scale", 0.1), period: config.length("floor_scale", 8192) as u32, offset: 1 }
    });

    let stack = &mut spec.network.main;
    let rotary = &mut stack.rotaries[0];
    rotary.style = RopeStyle::GptJ;
    // Its QK-norm follows RoPE. A rotation keeps a head's length, so the norm can go first, and it undoes RoPE's factor.
    let eps = config
        .or("use_qk_norm", true)
        .then(|| rms_norm_eps(config) / std::mem::replace(&mut rotary.attention_factor, 1.0).powi(2));
    for (index, attention) in stack.attentions_mut() {
        attention.scores.mask = chunks.filter(|_| types[index] == chunked).unwrap_or(Mask::Causal);
        if rotates[index] {
            let size = attention.heads().head_dim;
            attention.head_norms = eps.map(|eps| [(); 2].map(|()| VectorSlot::weightless_norm(size, eps)));
        } else {
            (attention.rotary, attention.query_scale) = (None, query_scale);
        }
    }
}

/// Whether each layer has RoPE. In spite of its name, `no_rope_layers` has a one for those that do.
fn rope_layers(config: &Config, layers: usize) -> Vec<bool> {
    let (listed, every) = (config.or("no_rope_layers", Vec::<u8>::new()), config.size("no_rope_layer_interval", 4));
    if (1..layers).contains(&listed.len()) {
        config.invalid("no_rope_layers", &format!("it must have an entry for each of the {layers} layers"));
    }
    (0..layers).map(|index| listed.get(index).map_or((index + 1) % every != 0, |&it| it != 0)).collect()
}
