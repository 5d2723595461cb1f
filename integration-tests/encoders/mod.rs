//! Models that classify or embed, against what `record_encoders.py` recorded.

mod batches;
mod cuda;
mod fields;
mod heads;
mod loading;
mod routes;
mod settings;

use serde_json::{Value, json};

use crate::cuda::assert_near;
use crate::support::{Launch, Server, Tiny, column, list, recorded};

const FLOAT32: f64 = 1e-4;

/// `count` words of a tiny model's, which differ with the count.
fn words(count: usize) -> String {
    (0..count).map(|at| format!("t{} ", 4 + (count + at * at) % 29)).collect()
}

fn predict(server: &Server, case: &Value) -> Value {
    server.json("/predict", &json!({"inputs": case["inputs"], "parameters": case["parameters"]}))
}

#[track_caller]
fn assert_recorded(server: &Server, recording: &Value, tolerance: f64) {
    list(&recording["cases"]).iter().for_each(|case| assert_near(&predict(server, case), &case["answer"], tolerance));
    if let Some(ranking) = recording.get("ranking").filter(|ranking| !ranking.is_null()) {
        let mut results = list(&server.json("/v1/rerank", ranking)["results"]).to_vec();
        assert!(results.is_sorted_by_key(|result| -result["relevance_score"].as_f64().unwrap()));
        results.sort_by_key(|result| result["index"].as_u64());
        assert_near(&column(&results, "/relevance_score").into(), &ranking["scores"], tolerance);
        assert_eq!(Value::from(column(&results, "/document/text")), ranking["documents"]);
    }
}

#[test]
fn each_family_classifies_as_the_pipeline_does() {
    let classifiers = ["bert", "distilbert", "roberta", "mpnet"].map(|family| format!("{family}-classifier"));
    for name in classifiers.iter().map(String::as_str).chain(["camembert-regressor", "bert-reranker"]) {
        let tiny = Tiny::encoder(name);
        assert_recorded(&tiny.launch().start(), &tiny.recording, FLOAT32);
    }
}

#[test]
fn an_encoder_decoder_classifies_as_the_pipeline_does() {
    for name in ["bart-classifier", "mbart-classifier", "t5-classifier", "mt5-reranker"] {
        let tiny = Tiny::encoder(name);
        let server = tiny.launch().start();
        assert_recorded(&server, &tiny.recording, FLOAT32);
        assert!(!server.start_log.contains("not used"), "{}", server.start_log);
    }
}

#[test]
fn a_decoder_classifies_and_embeds_as_the_libraries_do() {
    let classifiers = ["llama", "gpt2", "gpt-neox", "gemma3", "mixtral"].map(|family| format!("{family}-classifier"));
    for name in classifiers.iter().map(String::as_str).chain(["qwen3-reranker", "qwen3-embedder", "mistral-embedder"]) {
        let tiny = Tiny::encoder(name);
        assert_recorded(&tiny.launch().start(), &tiny.recording, FLOAT32);
    }
}

#[test]
fn each_family_embeds_as_sentence_transformers_does() {
    for name in ["bert", "bert-pooled", "distilbert-masked", "xlm-roberta-masked", "t5-encoder", "mt5-encoder"] {
        let tiny = Tiny::encoder(name);
        assert_recorded(&tiny.launch().start(), &tiny.recording, FLOAT32);
    }
}

#[test]
fn an_adapter_brings_its_own_classifier() {
    for family in ["bert", "distilbert", "bart", "t5", "qwen3"] {
        let (adapter, _base) = Tiny::adapter(&format!("lora-{family}-classifier"));
        let server = adapter.launch().start();
        assert_recorded(&server, &adapter.recording, FLOAT32);
        assert!(!server.start_log.contains("not used"), "{}", server.start_log);
    }
}

#[test]
fn a_real_cross_encoder_ranks_as_sentence_transformers_does() {
    let recording = recorded("ms-marco");
    assert_recorded(&Launch::new(recording["model"].as_str().unwrap()).start(), &recording, FLOAT32);
}

#[test]
fn a_real_model_embeds_as_sentence_transformers_does_and_nearly_so_in_narrower_types() {
    let recording = recorded("minilm");
    let case = &recording["cases"][0];
    for (flags, tolerance) in [("", 2e-6), ("--dtype bfloat16", 2e-3), ("--quantize int8 --num-shard 2", 1e-2)] {
        let server = Launch::new(recording["model"].as_str().unwrap()).flags(flags).start();
        let mut vectors: Vec<Vec<f64>> = serde_json::from_value(predict(&server, case)).unwrap();
        assert!(vectors.iter().all(|vector| vector.len() == 384));
        vectors.iter_mut().for_each(|vector| vector.truncate(list(&case["answer"][0]).len()));
        assert_near(&json!(vectors), &case["answer"], tolerance);
    }
}
