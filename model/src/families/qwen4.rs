//! Qwen4, which is Qwen3.5 with hyper-connections and sparse attention.

use penstock_ops::{Activation, Convolution, MAX_HEAD_SIZE, MAX_HISTORY, SparseIndex};
use serde_json::json;

use super::common::{Linear, activation};
use super::llama::rms_norm_eps;
use super::ngrams::{add_ngram_embeddings, zero_centered_norm};
use super::qwen3_5::{qwen3_5, with_experts};
use super::recurrent::outputs_of;
use crate::config::Config;
use crate::spec::{Absent, Connection, HyperConnections, Indexer, Mixer, ModelSpec, Recurrent, VectorSlot, View};

pub(super) fn qwen4(config: &Config) -> ModelSpec {
    let mut config = config.with_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "partial_rotary_factor": 1.0,
    }));
    let gate =
        activation(&config, if config.has("output_gate_type") { "output_gate_type" } else { "hidden_act" }, "silu");
    config.set("output_gate_type", "silu");
    if let Some(mut types) = config.optional::<Vec<String>>("layer_types") {
        let is_indexed = |name: &&mut String| ["indexed_attention", "qwen_sparse_attention"].contains(&name.as_str());
        types.iter_mut().filter(is_indexed).for_each(|name| *name = "full_attention".into());
        config.set("layer_types", types);
    }
    let mut spec = qwen3_5(&config);
    for layer in &mut spec.network.main.layers {
        if let Mixer::Recurrent(Recurrent { scanner: Some(scanner), .. }) = &mut layer.mixer.body {
            scanner.norm.activation = gate;
        }
    }
    add_hyper_connections(&config, &mut spec);
    add_indexers(&config, &mut spec);
    spec
}

/// Qwen4-MoE has Qwen2-MoE's experts in every layer, and n-gram embeddings before some layers.
pub(super) fn qwen4_moe(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }));
    let mut spec = with_experts(config, qwen4(config), config.or("norm_topk_prob", true), |_| true);
    add_ngram_embeddings(config, &mut spec);
    spec
}

/// Qwen4-Exp is Qwen4-MoE under its first name, and without defaults for the indexer.
pub(super) fn qwen4_exp(config: &Config) -> ModelSpec {
    let spec = qwen4_moe(config);
    if spec.network.main.indexers().next().is_some() {
        let fields = ["indexer_n_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio"];
        fields.into_iter().for_each(|field| config.require(field));
    }
    spec
}

fn add_hyper_connections(config: &Config, spec: &mut ModelSpec) {
    let (count, rank) = (config.count("hc_count", 4, 64), config.size("hc_lowrank", 320));
    let (width, eps, stack) = (count * spec.hidden_size(), rms_norm_eps(config), &mut spec.network.main);
    let connection = |module: &str, injects: bool| {
        let linear = |name: &str, outputs, inputs| Linear::new(&format!("{module}.{name}"), outputs, inputs, false);
        Connection {
            ngrams: None,
            norm: zero_centered_norm(&format!("{module}.hc_norm"), width, eps, 1.0 / count as f64),
            down: linear("input_mix_weight_down", rank, width),
            up: linear("input_mix_weight_up", width, rank),
            inject: injects.then(|| linear("block_inject_weight", count, width)),
        }
    };
    let mut connections = Vec::new();
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        (layer.mixer.norm, layer.feed_forward.norm) = (None, None);
        connections
            .extend(["attn", "mlp"].map(|it| connection(&format!("model.layers.{index}.{it}_hyper_connection"), true)));
    }
    connections.push(connection("model.hyper_connection_mixer", false));
    (stack.final_norm, stack.hyper) = (None, Some(HyperConnections { count, connections }));
}

fn add_indexers(config: &Config, spec: &mut ModelSpec) {
    let (num_heads, dim) =
        (config.count("indexer_n_heads", 16, 256), config.count("indexer_head_dim", 256, MAX_HEAD_SIZE));
    let (ratio, budget) =
        (config.count("indexer_compress_ratio", 4, MAX_HISTORY + 1), config.length("indexer_budget", 2048));
    if config.or("indexer_kv_heads", 1) != 1 {
        config.invalid("indexer_kv_heads", "the indexer has one key head");
    }
    if !budget.is_multiple_of(ratio) {
        config
            .invalid("indexer_budget", &format!("it must be a multiple of `indexer_compress_ratio`, which is {ratio}"));
    }
    let rotary_dim = spec.network.main.rotaries[0].rotary_dim();
    if dim < rotary_dim {
        config.invalid("indexer_head_dim", &format!("it must have room for the {rotary_dim} values that RoPE rotates"));
    }
    let positions = spec.positions.unwrap_or(usize::MAX).min(SparseIndex::MAX_GROUPS * ratio);
    spec.positions = Some(positions);
    let (hidden_size, eps, top_k) = (spec.hidden_size(), rms_norm_eps(config), (budget.min(positions) / ratio).max(1));
    for (index, attention) in spec.network.main.attentions_mut() {
        let at = |name: &str| format!("model.layers.{index}.self_attn.indexer.{name}");
        let saved = Linear::new(&at("index_qk_proj"), (num_heads + 1) * dim, hidden_size, false);
        let [queries, keys] = [0..num_heads * dim, num_heads * dim..(num_heads + 1) * dim]
            .map(|rows| outputs_of(&saved, &[View::Range(rows)]));
        let [query_norm, key_norm] =
            ["q_layernorm", "k_layernorm"].map(|name| zero_centered_norm(&at(name), dim, eps, 1.0));
        let mut weights = VectorSlot::constant(Absent::Ones, ratio * dim);
        weights.0[0].views.push(View::Affine { times: 1.0 / ratio as f64, plus: 0.0 });
        let activation = Activation::Identity;
        let pool =
            Convolution { channels: dim, taps: ratio, dilation: 1, weights, bias: None, activation, gated: false };
        attention.indexer = Some(Indexer { queries, num_heads, query_norm, keys, pool, key_norm });
        attention.scores.heads.index = Some(SparseIndex { dim, ratio, top_k });
    }
}
