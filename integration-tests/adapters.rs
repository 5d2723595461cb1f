//! A LoRA adapter, merged, answers as PEFT does with it unmerged.

use serde_json::json;

use crate::support::{Tiny, assert_mentions};

#[test]
fn every_kind_of_lora_is_merged_into_its_base() {
    for name in ["llama", "embeddings", "new-tokens", "gpt2", "phi3", "t5", "bart", "neox", "experts"] {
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
