//! A LoRA adapter, merged, answers as PEFT does with it unmerged.

mod by_request;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Tiny, assert_mentions};

const WEIGHTS: &str = "adapter_model.safetensors";

#[test]
fn every_kind_of_lora_is_merged_into_its_base() {
    let families =
        ["llama", "gpt2", "phi3", "t5", "bart", "neox", "experts", "latent", "gpt-oss", "llama4", "wrapped", "gemma4"];
    let kinds = ["embeddings", "new-tokens", "bias", "parameter", "rows-alone", "delta-net", "mamba", "streams"];
    let rows = ["token-rows", "token-rows-apart", "token-rows-t5", "token-rows-untied", "token-rows-marian"];
    let with_encoders = ["t5gemma2", "longt5", "led"];
    for name in families.into_iter().chain(with_encoders).chain(kinds).chain(rows) {
        let (adapter, _base) = Tiny::adapter(&format!("lora-{name}"));
        let server = adapter.launch().start();
        assert_mentions(&server.start_log, &["adapter_model.safetensors: merged"]);
        adapter.assert_served_by(&server);
    }
}

#[test]
fn a_base_that_has_moved_is_named_and_can_be_given() {
    let (adapter, base) = Tiny::adapter("lora-llama");
    adapter.set("adapter_config.json", json!({"base_model_name_or_path": "/mnt/training/base"}));
    assert_mentions(&adapter.launch().refusal(), &["/mnt/training/base", "does not exist", "--base-model-id"]);
    adapter.assert_served_by(&adapter.launch().env("BASE_MODEL_ID", base.folder()).start());
}

#[test]
fn an_adapter_for_another_base_or_of_another_kind_is_refused() {
    let (adapter, _base) = Tiny::adapter("lora-llama");
    let (wider, other) = (Tiny::new("llama-biased"), Tiny::new("gpt2"));
    assert_mentions(
        &adapter.launch().env("BASE_MODEL_ID", wider.folder()).refusal(),
        &["lora_B` is [12, 3]", "[20, 3]"],
    );
    assert_mentions(&adapter.launch().env("BASE_MODEL_ID", other.folder()).refusal(), &["no weight of the base model"]);
    adapter.set(
        "adapter_config.json",
        json!({"peft_type": "IA3", "init_lora_weights": "pissa", "layer_replication": [[0, 1]]}),
    );
    assert_mentions(&adapter.launch().refusal(), &["IA3", "pissa", "layer_replication", "merge_and_unload"]);
}

/// Saves only the tensors whose names do not contain `part`.
fn save_without(adapter: &Tiny, part: &str) {
    adapter.save(WEIGHTS, &adapter.tensors.clone().into_iter().filter(|(name, _)| !name.contains(part)).collect());
}

#[track_caller]
fn refused(name: &str, words: &[&str], change: impl FnOnce(&Tiny)) {
    let (adapter, _base) = Tiny::adapter(name);
    change(&adapter);
    assert_mentions(&adapter.launch().refusal(), words);
}

#[test]
fn what_was_saved_empty_or_in_part_is_refused() {
    refused("lora-llama", &[WEIGHTS, "saved empty", "no tensors"], |adapter| adapter.save(WEIGHTS, &[].into()));
    refused("lora-llama", &[WEIGHTS, "saved empty", "ZeRO-3"], |adapter| {
        adapter.save(WEIGHTS, &adapter.tensors.keys().map(|name| (name.clone(), (vec![0], vec![]))).collect());
    });
    for (name, left_out, words) in [
        ("lora-new-tokens", "lora_", ["saved empty", "lora_A"]),
        ("lora-new-tokens", "lm_head", ["lm_head", "modules_to_save"]),
        ("lora-token-rows", "trainable_tokens", ["without", "trained token rows"]),
        ("lora-gpt2", "magnitude", ["lora_magnitude_vector` is missing", "use_dora"]),
        ("lora-bias", "lora_B.bias", ["lora_B.bias` is missing", "lora_bias"]),
        ("lora-llama", "1.mlp.up_proj.lora_B", ["up_proj.lora_B", "missing"]),
    ] {
        refused(name, &words, |adapter| save_without(adapter, left_out));
    }
}

#[test]
fn a_config_that_does_not_go_with_the_tensors_or_names_another_variant_is_refused() {
    for (name, fields, words) in [
        ("lora-llama", json!({"r": 16}), ["rank 3", "same save"]),
        ("lora-llama", json!({"kasa_config": {"beta": 1}, "use_new_lora": true}), ["kasa_config", "use_new_lora"]),
        ("lora-llama", json!({"init_lora_weights": "OLoRA"}), ["OLoRA", "base's weights"]),
        ("lora-gpt2", json!({"use_dora": false}), ["lora_magnitude_vector", "use_dora"]),
        ("lora-token-rows", json!({"trainable_token_indices": null}), ["trained rows", "trainable_token_indices"]),
        ("lora-token-rows", json!({"trainable_token_indices": [5, 6, 37]}), ["token 37", "save_embedding_layers"]),
    ] {
        refused(name, &words, |adapter| adapter.set("adapter_config.json", fields));
    }
}

#[test]
fn trained_rows_reach_a_t5_head_that_has_its_own_weights_as_in_peft() {
    let (adapter, base) = Tiny::adapter("lora-token-rows-t5");
    base.set("config.json", json!({"tie_word_embeddings": false, "scale_decoder_outputs": true}));
    base.rename(
        |name| if name == "shared.weight" { vec![name.into(), "lm_head.weight".into()] } else { vec![name.into()] },
    );
    adapter.assert_served_by(&adapter.launch().start());
}

#[test]
fn wrappers_and_the_adapters_own_name_may_stand_in_its_names() {
    let (adapter, _base) = Tiny::adapter("lora-new-tokens");
    let bare = |name: &str| {
        let name = name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn");
        let name = name.replace("lora_A.", "lora_A.default._fsdp_wrapped_module.");
        format!("_orig_mod.{}", name.replace("lm_head.", "lm_head.modules_to_save.default."))
    };
    let mut tensors = BTreeMap::from_iter(adapter.tensors.iter().map(|(name, it)| (bare(name), it.clone())));
    tensors.insert("base_model.model.lm_head.original_module.weight".into(), (vec![40, 36], vec![0.0; 40 * 36]));
    adapter.save(WEIGHTS, &tensors);
    adapter.assert_served_by(&adapter.launch().start());

    let second = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.second.weight";
    tensors.insert(second.into(), (vec![3, 36], vec![0.0; 3 * 36]));
    adapter.save(WEIGHTS, &tensors);
    assert_mentions(&adapter.launch().refusal(), &["lora_A.second", "one adapter by itself"]);
}

#[test]
fn weights_beside_an_adapter_are_its_base_only_if_they_are_named_so() {
    let (adapter, mut base) = Tiny::adapter("lora-llama");
    for file in ["config.json", "generation_config.json", "tokenizer.json"] {
        std::fs::copy(base.path(file), adapter.path(file)).unwrap();
    }
    let named = |name: Value| adapter.set("adapter_config.json", json!({"base_model_name_or_path": name}));
    let plain = base.tensors.clone();
    // These stand for a merge.
    base.tensors.values_mut().for_each(|(_, values)| values.reverse());
    adapter.save("model.safetensors", &base.tensors);
    adapter.assert_served_by(&adapter.launch().start());

    let weights = std::fs::File::open(adapter.path(WEIGHTS)).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    for name in [json!("/mnt/training/base"), json!(null), json!(adapter.folder())] {
        named(name);
        assert_mentions(&adapter.launch().refusal(), &["model.safetensors", "merged", "--base-model-id"]);
    }
    adapter.save("model.safetensors", &plain);
    adapter.assert_served_by(&adapter.launch().env("BASE_MODEL_ID", adapter.folder()).start());
    weights.set_modified(std::time::SystemTime::now()).unwrap();
    adapter.assert_served_by(&adapter.launch().start());
}
