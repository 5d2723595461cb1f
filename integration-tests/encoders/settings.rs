//! Files that disagree, or that say a thing in an unusual place, are read as transformers and sentence-transformers do.

use serde_json::{Value, json};

use super::{FLOAT32, assert_recorded, predict, words};
use crate::cuda::assert_near;
use crate::support::{Server, Tiny, assert_mentions};

fn ask(server: &Server, inputs: Value) -> Value {
    predict(server, &json!({"inputs": inputs, "parameters": {"top_k": null, "truncation": true}}))
}

pub(super) fn modules(modules: &[(&str, &str)]) -> String {
    let module =
        |(path, class): &(&str, &str)| json!({"path": path, "type": format!("sentence_transformers.models.{class}")});
    Value::from_iter(modules.iter().map(module)).to_string()
}

#[test]
fn an_adapter_that_classifies_overrules_the_modules_of_its_base() {
    let (adapter, base) = Tiny::adapter("lora-bert-classifier");
    base.write("modules.json", modules(&[("", "Transformer"), ("1_Pooling", "Pooling")]));
    base.write("1_Pooling/config.json", "{}");
    assert_recorded(&adapter.launch().start(), &adapter.recording, FLOAT32);
}

#[test]
fn a_head_is_inferred_aloud_and_never_for_an_unknown_class() {
    let tiny = Tiny::encoder("bert-classifier");
    tiny.set("config.json", json!({"architectures": ["MeanBertModel"]}));
    assert_mentions(&tiny.launch().refusal(), &["MeanBertModel", "ForSequenceClassification"]);
    tiny.set("config.json", json!({"architectures": ["BertModel"]}));
    assert_mentions(&tiny.launch().start().start_log, &["a classifier that config.json does not name"]);
}

#[test]
fn a_decoder_generates_without_a_sound_pair_template_and_beside_modules_that_pool_nothing() {
    let tiny = Tiny::new("llama");
    let part = |kind: &str, id: &str| json!({kind: {"id": id, "type_id": 0}});
    let pair = [part("Sequence", "A"), part("SpecialToken", "[SEP]"), part("Sequence", "B")];
    let template = json!({"type": "TemplateProcessing", "single": [pair[0]], "pair": pair, "special_tokens": {}});
    tiny.set("tokenizer.json", json!({"post_processor": template}));
    tiny.write("modules.json", modules(&[("0_Transformer", "Transformer")]));
    let server = tiny.launch().start();
    tiny.assert_served_by(&server);
    assert!(!server.start_log.contains("panic"), "{}", server.start_log);

    tiny.write("modules.json", "{");
    assert_mentions(&tiny.launch().refusal(), &["modules.json"]);
}

#[test]
fn berts_class_brings_its_frame_and_its_settings_overrule_the_normalizer() {
    let tiny = Tiny::encoder("bert-reranker");
    let normalizer =
        json!({"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true});
    tiny.set("tokenizer.json", json!({"post_processor": null, "normalizer": normalizer}));
    // The class takes only a vocabulary of word pieces.
    let named = |id: usize| ["[UNK]", "t1", "[CLS]"].get(id).map_or(format!("t{id}"), |&it| it.into());
    let vocab = Value::from_iter((0..37).map(|id| (named(id), id)));
    tiny.set("tokenizer.json", json!({"model": {"type": "WordPiece", "vocab": vocab}}));
    let settings = json!({"tokenizer_class": "BertTokenizer", "cls_token": "[CLS]", "do_lower_case": false});
    tiny.set("tokenizer_config.json", settings);
    assert_recorded(&tiny.launch().start(), &tiny.recording, FLOAT32);
}

#[test]
fn distilberts_class_gives_no_segments_and_an_empty_second_text_is_none() {
    let tiny = Tiny::encoder("bert-reranker");
    tiny.write("tokenizer_config.json", r#"{"tokenizer_class": "DistilBertTokenizerFast"}"#);
    let server = tiny.launch().start();
    assert_eq!(ask(&server, json!({"text": "t5", "text_pair": "t6"})), ask(&server, json!("t5 t3 t6")));
    assert_eq!(ask(&server, json!({"text": "t5", "text_pair": ""})), ask(&server, json!("t5")));
}

#[test]
fn a_cut_takes_the_side_that_tokenizer_json_names_however_long_the_text_is() {
    let tiny = Tiny::encoder("bert-reranker");
    let truncation = json!({"direction": "Left", "max_length": 38, "strategy": "LongestFirst", "stride": 0});
    tiny.set("tokenizer.json", json!({"truncation": truncation}));
    let (server, kept, gap) = (tiny.launch().start(), words(36), " ".repeat(100_000));
    let (long, expected) = ("t9 ".repeat(100_000), ask(&server, json!(kept)));
    assert_eq!(ask(&server, json!(format!("{long}{kept}{gap}"))), expected);
    let parameters = json!({"top_k": null, "truncation": true, "truncation_direction": "right"});
    assert_eq!(predict(&server, &json!({"inputs": format!("{gap}{kept}{long}"), "parameters": parameters})), expected);
}

#[test]
fn a_long_prompt_is_counted_only_until_it_is_past_the_limit() {
    let tiny = Tiny::new("llama");
    let (server, gap) = (tiny.launch().start(), " ".repeat(150_000));
    let body = |inputs: String| json!({"inputs": inputs, "parameters": {"max_new_tokens": 1}});
    let refusal = server.post("/generate", &body(gap.clone() + &"t5 ".repeat(200_000))).text().unwrap();
    let counted = refusal.split_once("more than ").unwrap().1.split('"').next().unwrap();
    assert!(counted.parse::<usize>().unwrap() < 22_000, "{refusal}");
    assert_eq!(server.json("/generate", &body(format!("t5{gap}t6"))), server.json("/generate", &body("t5 t6".into())));
}

#[test]
fn a_cross_encoder_has_its_prompt_its_case_and_its_length() {
    let tiny = Tiny::encoder("bert-reranker");
    let rank = |query: &str, document: &str| {
        let reply = tiny.launch().start().json("/v1/rerank", &json!({"query": query, "documents": [document]}));
        reply["results"][0]["relevance_score"].clone()
    };
    let expected = rank("t4 t5", "t6 t7 t8");
    tiny.write("modules.json", modules(&[("", "Transformer")]));
    tiny.set("config_sentence_transformers.json", json!({"prompts": {"q": "T4 "}, "default_prompt_name": "q"}));
    let settings = json!({"do_lower_case": true, "max_seq_length": 20, "tokenizer_args": {"model_max_length": 8}});
    tiny.set("sentence_bert_config.json", settings);
    assert_near(&rank("T5", "T6 T7 T8 T9 T10"), &expected, FLOAT32);
}

#[test]
fn lowering_the_case_spares_special_tokens() {
    let tiny = Tiny::encoder("bert-pooled");
    let path = tiny.path("tokenizer.json");
    tiny.write("tokenizer.json", std::fs::read_to_string(path).unwrap().replace(r#""t3""#, r#""[SEP]""#));
    tiny.set("tokenizer_config.json", json!({"sep_token": "[SEP]"}));
    let expected = ask(&tiny.launch().start(), json!("t5 [SEP] t6"));
    tiny.set("sentence_bert_config.json", json!({"do_lower_case": true}));
    assert_eq!(ask(&tiny.launch().start(), json!("T5 [SEP] T6")), expected);
}
