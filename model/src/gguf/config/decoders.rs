//! The configs of the decoders that have attention in every layer.

use serde_json::{Map, Value, json};

use super::common::{
    SIGMOID, SOFTMAX, expert_size, experts, has_qkv_bias, head_dim, num_heads, routed_experts, window,
};
use super::keys::Keys;
use super::merged::merged;
use super::rope;

const WINDOW: &str = "attention.sliding_window";
const TEMPERATURE: &str = "attention.temperature_scale";

/// Mistral and Mixtral are saved as Llama, and so are some models that have Qwen2's biases.
pub(super) fn llama(keys: &Keys) -> Value {
    let window = keys.count(WINDOW);
    let family = match window {
        _ if keys.has("ffn_gate_inp.weight") => only_experts(keys, "mixtral"),
        Some(_) => json!({"model_type": "mistral"}),
        None if has_qkv_bias(keys) && !keys.has("attn_output.bias") => json!({"model_type": "qwen2"}),
        None => json!({"model_type": "llama"}),
    };
    merged([family, json!({"sliding_window": window})])
}

/// A family with experts in every layer, whose `intermediate_size` is theirs.
pub(super) fn only_experts(keys: &Keys, model_type: &str) -> Value {
    let scoring = if matches!(model_type, "minimax_m2" | "llama4_text") { SIGMOID } else { SOFTMAX };
    keys.only("expert_group_count", 1_u32);
    merged([experts(keys, scoring), json!({"model_type": model_type, "intermediate_size": expert_size(keys)})])
}

pub(super) fn mistral3(keys: &Keys) -> Value {
    let Some(beta) = keys.number(TEMPERATURE) else { return llama(keys) };
    let rope = merged([rope::parameters(keys, head_dim(keys)), json!({"llama_4_scaling_beta": beta})]);
    json!({"model_type": "ministral3", "rope_parameters": rope, "sliding_window": keys.count(WINDOW)})
}

pub(super) fn smollm3(keys: &Keys) -> Value {
    json!({"model_type": "smollm3", "no_rope_layers": keys.by_layer("attention.rope_pattern")})
}

pub(super) fn llama4(keys: &Keys) -> Value {
    // A window of zero marks a model without chunks, which has RoPE in every layer.
    let has_chunks = keys.get::<u32>(WINDOW) != Some(0);
    let rotates = keys.by_layer("attention.rope_pattern").or((!has_chunks).then(|| vec![1; keys.layers]));
    let own = json!({
        "intermediate_size_mlp": keys.columns("ffn_down.weight"), "attention_chunk_size": has_chunks.then_some(8192),
        "moe_layers": Vec::from_iter((0..keys.layers).filter(|&layer| keys.layer_has(layer, "ffn_gate_inp.weight"))),
        "no_rope_layers": rotates,
        // No tensor tells it, and Maverick is the one model without it.
        "use_qk_norm": keys.count("expert_count") != Some(128),
    });
    merged([only_experts(keys, "llama4_text"), own])
}

pub(super) fn qwen_moe(keys: &Keys, model_type: &str, normalize: bool) -> Value {
    keys.only("expert_group_count", 1_u32);
    let dense = Vec::from_iter((0..keys.layers).filter(|&layer| !keys.layer_has(layer, "ffn_gate_inp.weight")));
    let own = json!({
        "model_type": model_type, "norm_topk_prob": normalize, "mlp_only_layers": dense, "qkv_bias": has_qkv_bias(keys),
        "shared_expert_intermediate_size": keys.columns("ffn_down_shexp.weight").unwrap_or(0),
    });
    merged([experts(keys, SOFTMAX), own])
}

/// `layers_of_27b` tells the one size that does not scale its scores by the size of a head.
fn gemma(keys: &Keys, model_type: &str, period: usize, layers_of_27b: usize) -> Value {
    let scalar = match keys.layers == layers_of_27b {
        true => keys.size("embedding_length") / num_heads(keys),
        false => head_dim(keys),
    };
    let own = json!({
        "model_type": model_type, "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
    });
    merged([window(keys, period), own])
}

/// Its first files have neither the window nor the caps, which are the family's defaults.
pub(super) fn gemma2(keys: &Keys) -> Value {
    let caps = json!({
        "attn_logit_softcapping": keys.number("attn_logit_softcapping").unwrap_or(50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping").unwrap_or(30.0),
    });
    let mut fields = merged([gemma(keys, "gemma2", 2, 46), caps]);
    if keys.get::<u32>(WINDOW).is_none() {
        (fields["sliding_window"], fields["layer_types"]) = (4096.into(), Value::Null);
    }
    fields
}

pub(super) fn gemma3(keys: &Keys) -> Value {
    let rope = rope::by_layer_type(keys, head_dim(keys), 1e4);
    merged([gemma(keys, "gemma3_text", 6, 62), json!({"rope_parameters": rope})])
}

pub(super) fn gemma4(keys: &Keys) -> Value {
    let (slides, sliding_dim) = (keys.slides(6), keys.size("attention.key_length_swa"));
    keys.only("rope.dimension_count_swa", sliding_dim);
    let kv_heads = keys.by_layer("attention.head_count_kv").unwrap_or(vec![num_heads(keys); keys.layers]);
    let heads = |layer: usize| {
        let size = if slides[layer] { sliding_dim } else { head_dim(keys) };
        (layer.to_string(), json!({"head_dim": size, "num_key_value_heads": kv_heads[layer]}))
    };
    let lacks_values = |layer| keys.layer_has(layer, "attn_k.weight") && !keys.layer_has(layer, "attn_v.weight");
    let sizes = keys.by_layer("feed_forward_length").unwrap_or_default();
    let own = json!({
        "head_dim": sliding_dim, "per_layer_config": Map::from_iter((0..keys.layers).map(heads)),
        "rope_parameters": rope::by_layer_type(keys, head_dim(keys), 1e4),
        "attention_k_eq_v": (0..keys.layers).any(lacks_values),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers"),
        "use_double_wide_mlp": sizes.first() != sizes.last(),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input").unwrap_or(0),
        "vocab_size_per_layer_input": keys.rows("per_layer_token_embd.weight"),
        "enable_moe_block": keys.has("ffn_gate_inp.weight"), "num_experts": keys.count("expert_count"),
        "top_k_experts": keys.count("expert_used_count"),
    });
    merged([gemma(keys, "gemma4_text", 6, 0), experts(keys, SOFTMAX), own])
}

pub(super) fn glm4(keys: &Keys) -> Value {
    // With these it is GLM-4V, whose heads the converter has reordered.
    keys.refuse("rope.dimension_sections");
    json!({"model_type": "glm4"})
}

pub(super) fn glm4_moe(keys: &Keys) -> Value {
    let own = json!({"model_type": "glm4_moe", "use_qk_norm": keys.has("attn_q_norm.weight")});
    merged([routed_experts(keys, SIGMOID), own])
}

/// DeepSeek-V2, V3 and GLM-4.7-Flash. Only the first has no bias for the choice of experts.
pub(super) fn deepseek(keys: &Keys) -> Value {
    keys.only(TEMPERATURE, 0.0);
    let is_v2 = keys.has("ffn_gate_inp.weight") && !keys.has("exp_probs_b.bias");
    if is_v2 {
        keys.only("expert_weights_norm", false);
        keys.only("expert_group_count", 1_u32);
    }
    // Before the converter split `kv_b_proj`, the plain keys had the sizes of a head.
    let size = |key: &str| keys.count(&format!("{key}_mla")).unwrap_or_else(|| keys.size(key));
    let rope_dim = keys.size("rope.dimension_count");
    let own = json!({
        "model_type": if is_v2 { "deepseek_v2" } else { "deepseek_v3" },
        "q_lora_rank": keys.rows("attn_q_a.weight"), "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": size("attention.key_length").saturating_sub(rope_dim), "qk_rope_head_dim": rope_dim,
        "v_head_dim": size("attention.value_length"), "attention_bias": keys.has("attn_output.bias"),
        "rope_parameters": rope::parameters(keys, rope_dim),
    });
    merged([routed_experts(keys, if is_v2 { SOFTMAX } else { SIGMOID }), own])
}

pub(super) fn gpt_oss(keys: &Keys) -> Value {
    merged([only_experts(keys, "gpt_oss"), window(keys, 2)])
}

/// OLMo 3 is saved as OLMo 2 with a window.
pub(super) fn olmo2(keys: &Keys) -> Value {
    if keys.count(WINDOW).is_none() {
        return json!({"model_type": "olmo2"});
    }
    let rope = rope::by_layer_type(keys, head_dim(keys), rope::base(keys));
    merged([window(keys, 4), json!({"model_type": "olmo3", "rope_parameters": rope})])
}

pub(super) fn cohere2(keys: &Keys) -> Value {
    merged([
        window(keys, 4),
        json!({"model_type": "cohere2", "logit_scale": keys.number("logit_scale").unwrap_or(1.0)}),
    ])
}

pub(super) fn phi3(keys: &Keys) -> Value {
    json!({
        "model_type": "phi3", "sliding_window": keys.count(WINDOW),
        "original_max_position_embeddings": rope::original_length(keys),
    })
}

/// GPT-2 and StarCoder.
pub(super) fn gpt(keys: &Keys, model_type: &str) -> Value {
    json!({
        "model_type": model_type, "n_inner": keys.columns("ffn_down.weight"),
        "max_position_embeddings": keys.rows("position_embd.weight"),
    })
}

pub(super) fn starcoder2(keys: &Keys) -> Value {
    json!({"model_type": "starcoder2", "use_bias": keys.has("attn_output.bias"), "sliding_window": keys.count(WINDOW)})
}

pub(super) fn gpt_neox(keys: &Keys) -> Value {
    json!({"model_type": "gpt_neox", "use_parallel_residual": keys.require::<bool>("use_parallel_residual")})
}

pub(super) fn falcon(keys: &Keys) -> Value {
    json!({
        "model_type": "falcon", "new_decoder_architecture": true, "num_kv_heads": keys.count("attention.head_count_kv"),
        "num_ln_in_parallel_attn": if keys.has("attn_norm_2.weight") { 2 } else { 1 },
        "ffn_hidden_size": keys.columns("ffn_down.weight"),
    })
}
