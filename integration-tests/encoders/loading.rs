//! Encoders as people save them, and the refusals of those that cannot be served.

use std::fs;

use serde_json::{Value, json};

use super::{FLOAT32, assert_recorded, predict};
use crate::cuda::assert_near;
use crate::support::{Launch, MockHub, Tiny, assert_mentions};

#[test]
fn a_state_dict_with_old_names_and_its_bases_config_is_a_classifier() {
    let mut tiny = Tiny::encoder("bert-classifier");
    tiny.tensors.insert("bert.embeddings.position_ids".into(), (vec![1, 40], vec![0.0; 40]));
    let older = |name: &str| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    tiny.rename(|name| vec![format!("module.{}", older(name))]);
    let nulls = json!({"architectures": ["BertForMaskedLM"], "hidden_act": null, "type_vocab_size": null});
    tiny.set("config.json", nulls);
    let server = tiny.launch().start();
    assert_recorded(&server, &tiny.recording, FLOAT32);
    assert!(!server.start_log.contains("not used"), "{}", server.start_log);
}

#[test]
fn early_files_of_sentence_transformers_read_like_the_present_ones() {
    let (tiny, scratch) = (Tiny::encoder("t5-encoder"), tempfile::tempdir().unwrap());
    let module =
        |path: &str, class: &str| json!({"path": path, "type": format!("sentence_transformers.models.{class}")});
    let paths = [("0_Transformer", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense"), ("3", "Normalize")];
    tiny.write("modules.json", json!(paths.map(|(path, class)| module(path, class))).to_string());
    tiny.write("1_Pooling/config.json", r#"{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}"#);
    tiny.set("config.json", json!({"architectures": ["T5Model"]}));
    tiny.set("tokenizer_config.json", json!({"model_max_length": 512}));
    tiny.write("0_Transformer/sentence_bert_config.json", r#"{"max_seq_length": 24, "do_lower_case": true}"#);
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::rename(tiny.path(file), tiny.path("0_Transformer").join(file)).unwrap();
    }
    tiny.write("config.json", r#"{"__version__": "0.3.9"}"#);
    let archive = scratch.path().join("model.tar");
    let mut packer = tar::Builder::new(fs::File::create(&archive).unwrap());
    packer.append_dir_all("export", tiny.folder()).and_then(|()| packer.finish()).unwrap();

    let case = &tiny.recording["cases"][0];
    for model in [tiny.folder(), &archive] {
        let server = Launch::new(model).env("TMPDIR", scratch.path()).start();
        for index in [1, 4] {
            let shouted = json!({"inputs": case["inputs"][index].as_str().unwrap().to_uppercase()});
            assert_near(&predict(&server, &shouted), &case["answer"][index], FLOAT32);
        }
    }
}

#[test]
fn a_hub_model_comes_with_its_modules_also_from_a_mirror_and_from_the_cache() {
    for (name, lacks_api) in [("bert-pooled", false), ("bert-pooled", true), ("qwen3-embedder", false)] {
        let tiny = Tiny::encoder(name);
        let hub = MockHub::start();
        hub.push("team/embedder", "main", tiny.folder());
        hub.state().lacks_api = lacks_api;
        for offline in ["0", "1"] {
            let server = hub.launch("team/embedder").env("HF_HUB_OFFLINE", offline).start();
            assert_recorded(&server, &tiny.recording, FLOAT32);
        }
    }
}

#[test]
fn a_word_list_alone_frames_and_segments_a_pair() {
    let tiny = Tiny::encoder("bert-reranker");
    let named = |id: usize| ["[UNK]", "[PAD]", "[CLS]", "[SEP]"].get(id).map_or(format!("t{id}"), |&it| it.into());
    tiny.write("vocab.txt", (0..37).map(named).collect::<Vec<_>>().join("\r\n"));
    ["tokenizer.json", "tokenizer_config.json"].iter().for_each(|file| tiny.remove(file));
    let case = &tiny.recording["cases"][4];
    assert_near(&predict(&tiny.launch().start(), case), &case["answer"], FLOAT32);
}

#[test]
fn what_cannot_be_served_is_refused_with_cause_and_remedy() {
    let refusal = |name: &str, file: &str, fields: Value| {
        let tiny = Tiny::encoder(name);
        tiny.set(file, fields);
        tiny.launch().refusal()
    };
    let class = |name: &str| json!({"architectures": [name]});
    for (log, words) in [
        (
            refusal("bert", "config.json", class("BertForTokenClassification")),
            ["BertForTokenClassification", "AutoModel"],
        ),
        (refusal("bert", "config.json", class("BertForQuestionAnswering")), ["BertForQuestionAnswering", "whole text"]),
        (
            refusal("bert", "config.json", class("BertForSequenceClassification")),
            ["`classifier.weight`", "with its head"],
        ),
        (refusal("bert", "config.json", json!({"position_embedding_type": "alibi"})), ["alibi", "absolute"]),
        (refusal("bert-classifier", "config.json", json!({"id2label": {"0": "a"}})), ["classifier.weight", "[1, 18]"]),
        (
            refusal("bert-pooled", "1_Pooling/config.json", json!({"pooling_mode": "median"})),
            ["1_Pooling", "lasttoken"],
        ),
        (refusal("bert-pooled", "2_Dense/config.json", json!({"in_features": 5})), ["2_Dense/config.json", "108"]),
    ] {
        assert_mentions(&log, &words);
    }
    let tiny = Tiny::encoder("bert-pooled");
    assert_mentions(&tiny.launch().flags("--max-input-tokens 41").refusal(), &["41", "40"]);
    assert_mentions(&tiny.launch().flags("--draft-model-id any").refusal(), &["--draft-model-id", "no text"]);
    tiny.remove("2_Dense/model.safetensors");
    assert_mentions(&tiny.launch().refusal(), &["2_Dense has no weights"]);
    tiny.write("modules.json", r#"[{"path": "", "type": "mine.Transformer"}, {"path": "1", "type": "mine.Pooling"}]"#);
    assert_mentions(&tiny.launch().refusal(), &["mine.Transformer", "does not implement"]);
    tiny.write("modules.json", r#"[{"path": "../other", "type": "sentence_transformers.models.Transformer"}]"#);
    assert_mentions(&tiny.launch().refusal(), &["../other", "outside"]);
}

#[test]
fn inspect_describes_an_encoder() {
    let report = |name: &str| {
        let tiny = Tiny::encoder(name);
        let (is_ok, text) = Launch::inspect(tiny.folder()).output();
        assert!(is_ok && !text.contains("decoder") && !text.contains("cache"), "{text}");
        text
    };
    assert_mentions(&report("distilbert-classifier"), &["text-classification", "calm, rough, dry", "2 layers of 18"]);
    let words = ["feature-extraction", "cls pooling, a dense layer of 13, normalization", "24 tokens"];
    assert_mentions(&report("t5-encoder"), &words);
    assert_mentions(&report("bert"), &["mean of its tokens"]);
}
