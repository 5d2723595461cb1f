//! Mixtures of experts (MoE) as they are published: their layouts, their spare tensors and their limits.

use serde_json::json;

use crate::support::{Tiny, assert_mentions};

#[test]
fn layers_for_multi_token_prediction_are_not_reported_as_stray() {
    let mut tiny = Tiny::new("glm4-moe");
    for name in ["model.layers.2.eh_proj.weight", "mtp.fc.weight", "model.layers.3.stray.weight"] {
        tiny.tensors.insert(name.into(), (vec![1, 72], vec![0.0; 72]));
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.set("config.json", json!({"num_nextn_predict_layers": 1}));
    let server = tiny.launch().start();
    tiny.assert_served_by(&server);
    let warnings: String = server.start_log.lines().filter(|line| line.contains("WARN")).collect();
    assert_mentions(&warnings, &["stray"]);
    assert!(!warnings.contains("eh_proj") && !warnings.contains("mtp.fc"), "{warnings}");
}

#[test]
fn the_stacked_experts_of_qwen3_vl_are_read_either_way_round() {
    let mut tiny = Tiny::new("qwen3-vl-moe");
    for (shape, values) in tiny.tensors.iter_mut().filter(|(name, _)| name.contains(".experts.")).map(|it| it.1) {
        let [rows, columns] = [shape[1], shape[2]];
        let transposed =
            |matrix: &[f32]| Vec::from_iter((0..matrix.len()).map(|at| matrix[at % rows * columns + at / rows]));
        *values = values.chunks(rows * columns).flat_map(transposed).collect();
        shape.swap(1, 2);
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.assert_served_by(&tiny.launch().flags("--num-shard 2").start());
}

#[test]
fn the_first_llama_4_configs_mean_the_same() {
    let tiny = Tiny::new("llama4");
    tiny.set("config.json", json!({"attn_temperature_tuning": 4, "no_rope_layers": [], "layer_types": null}));
    tiny.assert_served_by(&tiny.launch().start());
}

#[test]
fn what_cannot_be_routed_or_read_is_refused_by_name() {
    for (name, fields, words) in [
        ("glm4-moe", json!({"n_group": 5}), ["n_group", "equal groups"]),
        ("glm4-moe", json!({"num_experts_per_tok": 7}), ["topk_group", "num_experts_per_tok"]),
        ("qwen2-moe", json!({"num_experts": 1_000_000}), ["num_experts", "from 1 to"]),
        ("olmoe", json!({"clip_qkv": 8}), ["clip_qkv", "does not implement"]),
        ("gpt-oss", json!({"quantization_config": {"quant_method": "mxfp4"}}), ["mxfp4", "no weight in that format"]),
        ("gpt-oss", json!({"intermediate_size": 44}), ["experts.gate_up_proj` is [5, 36, 90]", "[5, 36, 88]"]),
    ] {
        let tiny = Tiny::new(name);
        tiny.set("config.json", fields);
        assert_mentions(&tiny.launch().refusal(), &words);
    }
}
