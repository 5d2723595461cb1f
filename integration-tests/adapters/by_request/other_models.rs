//! Models that embed or see answer for a chosen adapter as they do with it merged.

use serde_json::{Value, json};

use super::{WEIGHTS, beside, refusal};
use crate::cuda::assert_near;
use crate::support::tiny::tensors;
use crate::support::{Server, Tiny, with};
use crate::{images, vision};

/// An adapter of rank 2 on the matrices whose names have both of the `words`.
fn trained(base: &Tiny, words: [&str; 2]) -> Tiny {
    let ((adapter, _), mut shapes) = (Tiny::adapter("lora-llama"), json!({}));
    for (name, (shape, _)) in base.tensors.iter().filter(|(name, _)| words.iter().all(|word| name.contains(word))) {
        let module = name.trim_end_matches(".weight");
        shapes[format!("base_model.model.{module}.lora_A.weight")] = json!([2, shape[1]]);
        shapes[format!("base_model.model.{module}.lora_B.weight")] = json!([shape[0], 2]);
    }
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 1, "base_model_name_or_path": base.folder()});
    adapter.write("adapter_config.json", config.to_string());
    adapter.save(WEIGHTS, &tensors(&shapes));
    adapter
}

/// The base is asked first, so that what it leaves in the caches would show in the adapter's answer.
fn assert_as_merged(base: &Tiny, adapter: &Tiny, ask: impl Fn(&Server, Value) -> Value) {
    let (server, merged) = (beside(base.launch(), &[("tuned", adapter)]).start(), adapter.launch().start());
    let (plain, tuned) = (ask(&server, json!({})), ask(&server, json!({"model": "tuned"})));
    assert_ne!(plain, tuned);
    assert_near(&tuned, &ask(&merged, json!({})), 2e-3);
}

#[test]
fn an_embedder_does() {
    let base = Tiny::encoder("bert-pooled");
    assert_as_merged(&base, &trained(&base, ["encoder.layer", "dense.weight"]), |server, chosen| {
        server.json("/v1/embeddings", &with(&chosen, json!({"input": ["t5 t9 t4", "t7"]})))["data"].take()
    });

    let adapter = trained(&base, ["encoder.layer", "dense.weight"]);
    let server = beside(base.launch(), &[("500", &adapter)]).flags("--served-model-name base").start();
    let expected = server.json("/predict", &json!({"inputs": "t5 t9", "model": "500"}));
    for chosen in [json!({"adapter_id": "500"}), json!({"parameters": {"adapter_id": "500"}})] {
        assert_eq!(server.json("/invocations", &with(&chosen, json!({"inputs": "t5 t9"}))), expected);
    }
    let of_triton = server.json("/v2/models/base/generate", &json!({"text_input": "t5 t9", "lora_name": "500"}));
    assert_near(&of_triton["embedding"], &expected, 1e-6);
}

#[test]
fn a_model_with_a_tower_does_unless_the_adapter_changes_the_tower() {
    let (base, parameters) = (vision::tiny("idefics3"), json!({"max_new_tokens": 8, "details": true}));
    let body = json!({"inputs": format!("t5 t6 ![]({}) t7 t8", vision::pixels(1, 40, 24)), "parameters": parameters});
    assert_as_merged(&base, &trained(&base, ["text_model", "v_proj.weight"]), |server, chosen| {
        server.json("/generate", &with(&body, chosen))["details"]["tokens"].take()
    });

    let of_both = trained(&base, ["layers", "v_proj.weight"]);
    let (server, body) = (beside(base.launch(), &[("both", &of_both)]).start(), with(&body, json!({"model": "both"})));
    // The image's pixels are cut short, which only decoding would show.
    let file = images::png(1, 40, 24);
    let cut = format!("![]({})", images::data(&file[..file.len() / 2]));
    let (status, text) = refusal(&server, "/generate", with(&body, json!({"inputs": cut})));
    assert!(status == 422 && text.contains("vision tower"), "{status} {text}");
    assert_eq!(refusal(&server, "/generate", with(&body, json!({"inputs": "t5 t6"}))).0, 200);
}
