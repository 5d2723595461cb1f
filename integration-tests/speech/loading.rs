//! Fine-tunes as people save them.

use serde_json::json;

use super::{sound, tiny, transcribe};
use crate::support::assert_mentions;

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
