//! The fields that several architectures share.

use serde_json::{Value, json};

use super::keys::Keys;
use super::merged::merged;
use super::rope;

/// The values of `expert_gating_func`.
pub(super) const SOFTMAX: u32 = 1;
pub(super) const SIGMOID: u32 = 2;

pub(super) fn num_heads(keys: &Keys) -> usize {
    keys.largest("attention.head_count").unwrap_or_else(|| keys.size("attention.head_count"))
}

pub(super) fn head_dim(keys: &Keys) -> usize {
    keys.count("attention.key_length").unwrap_or_else(|| keys.size("embedding_length") / num_heads(keys)).max(1)
}

/// Whether the queries, keys and values have biases, be they saved apart or fused.
pub(super) fn has_qkv_bias(keys: &Keys) -> bool {
    keys.has("attn_q.bias") || keys.has("attn_qkv.bias")
}

fn eps(keys: &Keys) -> Option<f64> {
    let either = keys.get("attention.layer_norm_rms_epsilon").or(keys.get("attention.layer_norm_epsilon"));
    either.or_else(|| keys.require("attention.layer_norm_rms_epsilon"))
}

/// What most families read, under each name that one of them has for it.
pub(super) fn common(keys: &Keys) -> Value {
    let (num_heads, head_dim, eps) = (num_heads(keys), head_dim(keys), eps(keys));
    let token = |key: &str| keys.gguf.metadata.get::<u32>(&format!("tokenizer.ggml.{key}")).ok().flatten();
    json!({
        "vocab_size": keys.rows("token_embd.weight"), "tie_word_embeddings": !keys.has("output.weight"),
        "hidden_size": keys.size("embedding_length"), "intermediate_size": keys.columns("ffn_down.weight"),
        "num_hidden_layers": keys.layers, "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": num_heads, "head_dim": head_dim,
        "num_key_value_heads": keys.largest("attention.head_count_kv").unwrap_or(num_heads),
        "rms_norm_eps": eps, "layer_norm_eps": eps, "layer_norm_epsilon": eps, "norm_eps": eps, "norm_epsilon": eps,
        "attention_bias": has_qkv_bias(keys), "mlp_bias": keys.has("ffn_down.bias"),
        "rope_parameters": rope::parameters(keys, head_dim),
        "bos_token_id": token("bos_token_id"), "eos_token_id": token("eos_token_id"),
    })
}

/// The sizes of the experts. `scoring` is the one `expert_gating_func` that the family has.
pub(super) fn experts(keys: &Keys, scoring: u32) -> Value {
    if keys.count("expert_gating_func").is_some() {
        keys.only("expert_gating_func", scoring);
    }
    let has_experts = keys.has("ffn_gate_inp.weight");
    json!({
        "num_local_experts": has_experts.then(|| keys.size("expert_count")),
        "num_experts_per_tok": has_experts.then(|| keys.size("expert_used_count")),
        "moe_intermediate_size": expert_size(keys),
    })
}

/// The first files of Mixtral have a tensor for each expert.
pub(super) fn expert_size(keys: &Keys) -> Option<usize> {
    keys.columns("ffn_down_exps.weight").or(keys.columns("ffn_down.0.weight"))
}

/// The experts of DeepSeek and of those that followed it.
pub(super) fn routed_experts(keys: &Keys, scoring: u32) -> Value {
    let shared = keys.columns("ffn_down_shexp.weight").unwrap_or(0);
    let groups = keys.count("expert_group_count").unwrap_or(1);
    let routing = json!({
        "n_group": groups, "topk_group": keys.count("expert_group_used_count").unwrap_or(groups),
        "norm_topk_prob": keys.get("expert_weights_norm").unwrap_or(false),
        "routed_scaling_factor": keys.number("expert_weights_scale").unwrap_or(1.0),
        "n_shared_experts": expert_size(keys).and_then(|size| shared.checked_div(size)),
        "first_k_dense_replace": first_with_experts(keys),
    });
    merged([experts(keys, scoring), routing])
}

pub(super) fn first_with_experts(keys: &Keys) -> usize {
    (0..keys.layers).take_while(|&layer| !keys.layer_has(layer, "ffn_gate_inp.weight")).count()
}

/// A sliding window in the layers that the file lists, or else in all but the last of each `usual_period`.
pub(super) fn window(keys: &Keys, usual_period: usize) -> Value {
    let kind = |slides: bool| if slides { "sliding_attention" } else { "full_attention" };
    let types = Vec::from_iter(keys.slides(usual_period).into_iter().map(kind));
    json!({"sliding_window": keys.count("attention.sliding_window"), "layer_types": types})
}
