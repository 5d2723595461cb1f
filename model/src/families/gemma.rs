use penstock_ops::Norm;
use serde_json::json;

use super::common::{Layer, activation, layer_types, set_sliding_window};
use super::llama::{Biases, add_rope, rms_norm_eps, without_rope};
use super::qwen::add_qk_norm;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, VectorSlot, View};

/// Gemma 2 is Llama with a norm on each side of a sublayer, soft caps, and a window in every other layer.
pub(super) fn gemma2(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
    }));
    let (mut spec, _) = gemma(config, 2);
    add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    let soft_cap = config.positive("attn_logit_softcapping").map(|cap| cap as f32);
    spec.network.main.attentions_mut().for_each(|(_, attention)| attention.scores.soft_cap = soft_cap);
    add_one_to_norm_weights(spec)
}

/// Gemma 3 has QK-norm in place of soft-capped scores, and its sliding-window layers have a RoPE base of their own.
pub(super) fn gemma3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"vocab_size": 262_208, "max_position_embeddings": 131_072}));
    let (mut spec, slides) = gemma(config, config.size("sliding_window_pattern", 6));
    add_qk_norm(config, &mut spec);
    let (section, rotary_dim, positions) =
        (config.section("rope_parameters"), spec.network.main.heads().head_dim, spec.positions);
    for (kind, scaling, field, default) in [
        ("full_attention", config.section("rope_scaling"), "rope_theta", 1e6),
        ("sliding_attention", None, "rope_local_base_freq", 1e4),
    ] {
        let own = section.as_ref().and_then(|section| section.section(kind));
        let base =
            own.as_ref().and_then(|own| own.positive("rope_theta")).or(config.positive(field)).unwrap_or(default);
        let fields =
            RopeConfig { config, section: scaling.or(own), base, rotary_dim, positions: positions.unwrap_or(1) };
        spec.network.main.rotaries.push(fields.read().0);
    }
    spec.network
        .main
        .attentions_mut()
        .for_each(|(index, attention)| attention.rotary = Some(usize::from(slides[index])));
    add_one_to_norm_weights(spec)
}

/// The larger Gemma 3s are saved with a vision tower, which text never passes through.
pub(super) fn gemma3_language_model(config: &Config) -> ModelSpec {
    config.require("text_config");
    gemma3(config.section("text_config").as_ref().unwrap_or(config))
}

/// Unless `layer_types` says otherwise, one layer in `period` has no window. Also returns which layers slide.
fn gemma(config: &Config, period: usize) -> (ModelSpec, Vec<bool>) {
    if config.is_on("use_bidirectional_attention") {
        config.unsupported(
            "use_bidirectional_attention",
            "It runs this family as a decoder, in which no token sees ahead.",
        );
    }
    let mut config = config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    // Gemma's configs carry this field along, and its code reads `hidden_activation` instead.
    config.set("hidden_act", "silu");
    let mut spec = without_rope(&config, Biases::of_attention(&config));
    let slides = layer_types(&config, &spec, |index| (index + 1) % period != 0);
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

/// Gemma's RMSNorm multiplies by one plus the saved weight.
fn add_one_to_norm_weights(mut spec: ModelSpec) -> ModelSpec {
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
