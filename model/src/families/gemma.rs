use penstock_ops::Norm;
use serde_json::json;

use super::common::{Layer, activation, set_sliding_window, sliding_layers};
use super::llama::{Biases, add_rope, add_rope_by_layer_type, rms_norm_eps, with_rope, without_rope};
use super::qwen::add_qk_norm;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, VectorSlot, View};

/// Gemma is Llama with scaled embeddings and GeGLU.
pub(super) fn gemma(config: &Config) -> ModelSpec {
    refuse_bidirectional(config);
    let mut config = config.with_defaults(json!({
        "vocab_size": 256_000, "hidden_size": 3072, "intermediate_size": 24_576, "num_hidden_layers": 28,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "max_position_embeddings": 8192,
        "tie_word_embeddings": true,
    }));
    // The released configs say `gelu`, and mean its tanh form.
    if config.text("hidden_act", "gelu") == "gelu" {
        config.set("hidden_act", "gelu_pytorch_tanh");
    }
    let mut spec = with_rope(&config, Biases::of_attention(&config));
    spec.network.main.embedding.scale = (spec.hidden_size() as f32).sqrt();
    add_one_to_norm_weights(spec)
}

/// Gemma 2 is Gemma with a norm on each side of a sublayer, soft caps, and a window in every other layer.
pub(super) fn gemma2(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
    }));
    let (mut spec, _) = sandwiched(config, 2);
    add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    let soft_cap = config.positive("attn_logit_softcapping").map(|cap| cap as f32);
    spec.network.main.attentions_mut().for_each(|(_, attention)| attention.scores.soft_cap = soft_cap);
    add_one_to_norm_weights(spec)
}

/// Gemma 3 has QK-norm in place of soft-capped scores, and its sliding-window layers have a RoPE base of their own.
pub(super) fn gemma3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"vocab_size": 262_208, "max_position_embeddings": 131_072}));
    let (mut spec, slides) = sandwiched(config, config.size("sliding_window_pattern", 6));
    add_qk_norm(config, &mut spec);
    add_rope_by_layer_type(
        config,
        &mut spec,
        &slides,
        [(Some("rope_theta"), 1e6), (Some("rope_local_base_freq"), 1e4)],
    );
    add_one_to_norm_weights(spec)
}

/// Unless `layer_types` says otherwise, one layer in `period` has no window. Also returns which layers slide.
pub(super) fn sandwiched(config: &Config, period: usize) -> (ModelSpec, Vec<bool>) {
    refuse_bidirectional(config);
    let mut config = config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    // Gemma's configs carry this field along, and its code reads `hidden_activation` instead.
    config.set("hidden_act", "silu");
    let mut spec = without_rope(&config, Biases::of_attention(&config));
    let slides = sliding_layers(&config, &spec, |index| (index + 1) % period != 0);
    set_sliding_window(&config, &mut spec, |index| slides[index]);
    spec.network.logit_cap = config.positive("final_logit_softcapping").map(|cap| cap as f32);
    let (hidden_size, decoder) = (spec.hidden_size(), &mut spec.network.main);
    decoder.embedding.scale = (hidden_size as f32).sqrt();
    decoder.activation = activation(&config, "hidden_activation", "gelu_pytorch_tanh");
    let scale = config.positive("query_pre_attn_scalar").unwrap_or(256.0).sqrt().recip() as f32;
    decoder.attentions_mut().for_each(|(_, attention)| attention.scores.scale = scale);
    let eps = rms_norm_eps(&config);
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let norm = |module: &str| VectorSlot::rms_norm(&format!("model.layers.{index}.{module}"), hidden_size, eps);
        layer.mixer.output_norm = Some(norm("post_attention_layernorm"));
        layer.feed_forward.norm = Some(norm("pre_feedforward_layernorm"));
        layer.feed_forward.output_norm = Some(norm("post_feedforward_layernorm"));
    }
    (spec, slides)
}

fn refuse_bidirectional(config: &Config) {
    if config.is_on("use_bidirectional_attention") {
        let remedy = "It runs this family as a decoder, in which no token sees ahead.";
        config.unsupported("use_bidirectional_attention", remedy);
    }
}

/// Gemma's RMSNorm multiplies by one plus the saved weight.
pub(super) fn add_one_to_norm_weights(mut spec: ModelSpec) -> ModelSpec {
    let add_one = |norm: &mut Norm<VectorSlot>| norm.weight.0[0].views.push(View::Affine { times: 1.0, plus: 1.0 });
    let decoder = &mut spec.network.main;
    for Layer { mixer, feed_forward, .. } in &mut decoder.layers {
        let norms = [&mut mixer.norm, &mut mixer.output_norm, &mut feed_forward.norm, &mut feed_forward.output_norm];
        norms.into_iter().flatten().for_each(add_one);
    }
    decoder.attentions_mut().flat_map(|(_, attention)| attention.head_norms.iter_mut().flatten()).for_each(add_one);
    decoder.final_norm.iter_mut().for_each(add_one);
    spec
}
