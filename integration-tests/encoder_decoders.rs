//! What T5Gemma, LongT5 and LED add to the encoder-decoders: side keys, long sources, and the ways they are published.

use serde_json::{Value, json};

use crate::batching::{assert_invariant, requests, ways};
use crate::support::{Launch, Tiny, assert_mentions};

fn words(count: usize) -> String {
    (0..count).map(|at| format!("t{} ", 4 + at * at % 29)).collect()
}

#[test]
fn side_keys_give_the_same_bits_in_any_batch() {
    // The shortest source has no global token, and the others end within a block.
    let sources = [2, 19, 70].map(words);
    for name in ["t5gemma2", "longt5-global"] {
        let tiny = Tiny::new(name);
        assert_invariant(|| tiny.launch(), 256, &requests(&sources.each_ref().map(String::as_str), &ways()));
    }
}

#[test]
fn a_source_of_several_cache_groups_is_encoded_once() {
    let tiny = Tiny::new("t5gemma2");
    let (server, body) = (tiny.launch().start(), json!({"prompt": vec![7; 40], "max_tokens": 1}));
    let cached = || server.json("/v1/completions", &body)["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    assert_eq!([cached(), cached()], [0, 40]);
}

#[test]
fn led_has_a_limit_for_each_side_and_leaves_its_global_weights_without_a_warning() {
    let tiny = Tiny::new("led");
    let log = tiny.launch().start().start_log.clone();
    assert_mentions(&log, &["--max-input-tokens is 300, and --max-total-tokens is 40"]);
    assert!(!log.contains("_global"), "{log}");
    assert_mentions(&tiny.launch().flags("--max-input-tokens 301").refusal(), &["301", "300"]);
    assert_mentions(&tiny.launch().flags("--max-total-tokens 41").refusal(), &["41", "40"]);
    tiny.set("config.json", json!({"attention_window": [4, 7]}));
    assert_mentions(&tiny.launch().refusal(), &["`attention_window`", "even"]);
}

#[test]
fn longt5_takes_a_source_of_16k_tokens_by_default() {
    let tiny = Tiny::new("longt5-local");
    let reply = tiny.launch().start().json("/v1/completions", &json!({"prompt": vec![7; 16_384], "max_tokens": 1}));
    assert_eq!(reply["usage"]["prompt_tokens"], 16_384);
    tiny.set("config.json", json!({"encoder_attention_type": "dilated"}));
    assert_mentions(&tiny.launch().refusal(), &["`encoder_attention_type`", "transient-global"]);
}

#[test]
fn t5gemma2_loads_under_either_name_of_its_encoder_and_leaves_no_tensor_over() {
    let tiny = Tiny::new("t5gemma2");
    let (_, report) = Launch::inspect(tiny.folder()).output();
    assert!(report.contains("t5gemma2") && !report.contains("vision_tower"), "{report}");
    tiny.rename(|name| vec![name.replace("model.encoder.", "model.encoder.text_model.")]);
    tiny.assert_served_by(&tiny.launch().start());
}

#[test]
fn t5gemma_starts_from_the_bos_token_of_its_decoder_if_nothing_else_names_one() {
    let tiny = Tiny::new("t5gemma");
    tiny.set("config.json", json!({"bos_token_id": Value::Null}));
    tiny.write("generation_config.json", json!({"eos_token_id": 2}).to_string());
    tiny.assert_served_by(&tiny.launch().start());
}

#[test]
fn umt5_loads_without_a_model_type_as_it_is_published() {
    let tiny = Tiny::new("umt5");
    let mut config = tiny.recording["config"].clone();
    config.as_object_mut().unwrap().remove("model_type");
    tiny.write("config.json", config.to_string());
    tiny.assert_served_by(&tiny.launch().start());
}
