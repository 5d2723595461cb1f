//! Fine-tunes as people save them.

use serde_json::json;

use super::{sound, tiny, transcribe};
use crate::support::tiny::tensors;
use crate::support::{Server, assert_mentions};

#[test]
fn a_fine_tune_keeps_its_language_under_either_name() {
    let tiny = tiny("whisper");
    let language = |fields| {
        let server = tiny.launch().start();
        let mut fields: serde_json::Value = fields;
        fields["response_format"] = "verbose_json".into();
        transcribe(&server, &sound(9000), fields)["language"].clone()
    };
    let detected = language(json!({}));
    let (other, token) = if detected == "english" { ("german", 43) } else { ("english", 42) };
    tiny.set("generation_config.json", json!({"forced_decoder_ids": [[1, token], [2, 45], [3, 49]]}));
    assert_eq!(language(json!({})), other);
    tiny.set("generation_config.json", json!({"forced_decoder_ids": null, "language": other, "task": "transcribe"}));
    assert_eq!([language(json!({})), language(json!({"language": "auto"}))], [other.into(), detected]);
}

#[test]
fn what_cannot_be_served_is_refused_at_the_start() {
    let tiny = tiny("whisper");
    assert_mentions(&tiny.launch().flags("--max-input-tokens 20").refusal(), &["takes 50 positions"]);
    assert_mentions(&tiny.launch().env("DRAFT_MODEL_ID", tiny.folder()).refusal(), &["--draft-model-id"]);
    tiny.set("preprocessor_config.json", json!({"sampling_rate": 8000}));
    assert_mentions(&tiny.launch().refusal(), &["preprocessor_config.json", "`sampling_rate`"]);
    tiny.remove("preprocessor_config.json");
    tiny.remove("generation_config.json");
    assert_mentions(&tiny.launch().refusal(), &["<|startofprev|>", "generation config"]);
    tiny.set("config.json", json!({"architectures": ["WhisperForAudioClassification"]}));
    assert_mentions(&tiny.launch().refusal(), &["WhisperForAudioClassification"]);
}

#[test]
fn an_adapter_hears_the_same_merged_or_chosen_by_the_request() {
    let (base, adapter) = (tiny("whisper"), tiny("whisper"));
    let factors = |module: &str| {
        let name = |factor: &str| format!("base_model.model.model.{module}.lora_{factor}.weight");
        [(name("A"), json!([2, 24])), (name("B"), json!([24, 2]))]
    };
    let modules = ["encoder.layers.0.self_attn.v_proj", "decoder.layers.1.encoder_attn.v_proj"];
    adapter.save("adapter_model.safetensors", &tensors(&modules.into_iter().flat_map(factors).collect()));
    ["model.safetensors", "config.json", "generation_config.json"].into_iter().for_each(|file| adapter.remove(file));
    // PEFT has no task for Whisper.
    let config = json!({
        "peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": modules, "task_type": null,
        "base_model_name_or_path": base.folder(), "auto_mapping": {"base_model_class": "WhisperForConditionalGeneration"},
    });
    adapter.set("adapter_config.json", config);
    let heard = |server: &Server, model: &str| {
        let reply = transcribe(server, &sound(9000), json!({"model": model, "response_format": "verbose_json"}));
        (reply["text"].clone(), reply["segments"][0]["avg_logprob"].as_f64().unwrap())
    };
    let merged = heard(&adapter.launch().start(), "any");
    let server = base.launch().env("LORA_ADAPTERS", format!("tuned={}", adapter.folder().display())).start();
    let [plain, chosen] = ["", "tuned"].map(|model| heard(&server, model));
    assert!(chosen.0 == merged.0 && (chosen.1 - merged.1).abs() < 1e-3, "{chosen:?} {merged:?}");
    assert!((plain.1 - merged.1).abs() > 1e-2, "{plain:?} {merged:?}");
}
