//! The configs of the families that may have recurrent layers. Each layer's tensors tell its type.

use serde_json::{Value, json};

use super::common::{SIGMOID, SOFTMAX, expert_size, experts, first_with_experts, head_dim, routed_experts};
use super::decoders::qwen_moe;
use super::keys::Keys;
use super::merged::merged;
use super::rope;

fn layer_types(keys: &Keys) -> Vec<&'static str> {
    keys.each_layer(|layer| match keys.layer_has(layer, "ssm_out.weight") {
        true => "linear_attention",
        false if keys.layer_has(layer, "shortconv.out_proj.weight") => "conv",
        false => "full_attention",
    })
}

/// The number of a scan's value heads, and their size.
fn value_heads(keys: &Keys) -> (usize, usize) {
    let heads = keys.size("ssm.time_step_rank");
    (heads, keys.size("ssm.inner_size") / heads)
}

pub(super) fn delta_net(keys: &Keys, model_type: &str) -> Value {
    let (heads, size) = value_heads(keys);
    let own = json!({
        "layer_types": layer_types(keys), "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"), "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": heads, "linear_value_head_dim": size,
    });
    merged([qwen_moe(keys, model_type, true), own])
}

pub(super) fn qwen4(keys: &Keys) -> Value {
    let own = json!({
        "output_gate_type": "sigmoid", "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"), "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_compress_ratio": keys.largest("attention.compress_ratios"),
    });
    merged([delta_net(keys, "qwen4_exp_text"), own, ngrams(keys).unwrap_or_default()])
}

fn ngrams(keys: &Keys) -> Option<Value> {
    let &[layer] = keys.get::<&[i64]>("ple.layers")? else {
        keys.unsupported("ple.layers");
        return None;
    };
    let sizes: &[i64] = keys.require("ple.head_vocab_sizes")?;
    Some(json!({
        "ple_layer_ids": [layer.saturating_add(1)], "ngram_size": keys.size("ple.ngram_size"),
        "heads_per_ngram": keys.size("ple.heads_per_ngram"), "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ple_embed_dim": keys.columns("ple_value.weight"), "eos_token_id": keys.require::<u32>("ple.eos_token_id"),
        "ple_layer_multipliers": keys.require::<&[i64]>("ple.layer_multipliers"),
        "ngram_vocab_size_base": sizes.first(), "split_ngram_parts": 1, "make_ngram_vocab_size_divisible_by": 1,
    }))
}

/// Granite 4 is saved under the older names if it has no Mamba layer.
pub(super) fn granite(keys: &Keys) -> Value {
    let (has_rope, has_mamba) = (keys.get("rope.scaling.finetuned").unwrap_or(true), keys.has("ssm_out.weight"));
    let (has_experts, shared) = (keys.has("ffn_gate_inp.weight"), keys.columns("ffn_down_shexp.weight"));
    let model_type = match (has_experts, shared) {
        _ if has_mamba || !has_rope => "granitemoehybrid",
        (true, Some(_)) => "granitemoeshared",
        (true, None) => "granitemoe",
        (false, _) => "granite",
    };
    let own = json!({
        "model_type": model_type, "layer_types": layer_types(keys), "intermediate_size": expert_size(keys),
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
        "num_local_experts": (!has_experts).then_some(0),
        "shared_intermediate_size": shared.or(keys.columns("ffn_down.weight")),
        "attention_multiplier": keys.number("attention.scale").unwrap_or((head_dim(keys) as f64).sqrt().recip()),
        "embedding_multiplier": keys.number("embedding_scale"), "residual_multiplier": keys.number("residual_scale"),
        "logits_scaling": keys.number("logit_scale"),
    });
    let mamba = has_mamba.then(|| {
        json!({
            "mamba_expand": keys.size("ssm.inner_size") / keys.size("embedding_length"),
            "mamba_n_heads": value_heads(keys).0, "mamba_d_state": keys.size("ssm.state_size"),
            "mamba_proj_bias": keys.has("ssm_in.bias"),
        })
    });
    let mamba = mamba.map(|own| merged([mamba2(keys), own]));
    merged([experts(keys, SOFTMAX), own, mamba.unwrap_or_default()])
}

/// The fields that Granite and Nemotron have the same names for.
fn mamba2(keys: &Keys) -> Value {
    json!({
        "mamba_n_groups": keys.size("ssm.group_count"), "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
    })
}

pub(super) fn nemotron(keys: &Keys) -> Value {
    let kinds = [("ssm_out.weight", "linear_attention"), ("ffn_gate_inp.weight", "moe"), ("ffn_down.weight", "mlp")];
    let kind = |layer| kinds.iter().find(|it| keys.layer_has(layer, it.0)).map_or("full_attention", |it| it.1);
    let (heads, size) = value_heads(keys);
    let own = json!({
        "model_type": "nemotron_h", "layers_block_type": keys.each_layer(kind), "use_bias": keys.has("ssm_in.bias"),
        "mamba_num_heads": heads, "mamba_head_dim": size, "ssm_state_size": keys.size("ssm.state_size"),
        "moe_shared_expert_intermediate_size": keys.columns("ffn_down_shexp.weight"),
        "moe_latent_size": keys.rows("ffn_latent_down.weight"),
    });
    merged([routed_experts(keys, SIGMOID), mamba2(keys), own])
}

fn lfm(keys: &Keys, model_type: &str) -> Value {
    json!({
        "model_type": model_type, "layer_types": layer_types(keys), "block_auto_adjust_ff_dim": false,
        "conv_L_cache": keys.size("shortconv.l_cache"), "conv_bias": keys.has("shortconv.conv.bias"),
    })
}

pub(super) fn lfm2(keys: &Keys) -> Value {
    keys.only("attention.sliding_window", 0_u32);
    lfm(keys, "lfm2")
}

pub(super) fn lfm2_moe(keys: &Keys) -> Value {
    let own = json!({
        "num_dense_layers": first_with_experts(keys), "use_expert_bias": keys.has("exp_probs_b.bias"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
    });
    merged([lfm(keys, "lfm2_moe"), experts(keys, SIGMOID), own])
}

pub(super) fn lfm3(keys: &Keys) -> Value {
    let kind = |(kind, slides)| if slides && kind != "conv" { "sliding_attention" } else { kind };
    let own = json!({
        "layer_types": Vec::from_iter(layer_types(keys).into_iter().zip(keys.slides(1)).map(kind)),
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": rope::by_layer_type(keys, head_dim(keys), 1e4),
        "use_attention_gate": keys.has("attn_gate.weight"), "use_sandwich_norm": keys.has("post_ffw_norm.weight"),
    });
    merged([lfm(keys, "lfm3"), own])
}
