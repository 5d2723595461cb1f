//! A field of TEI's or vLLM's that would change the result is honoured, or refused by name.

use serde_json::{Value, json};

use super::FLOAT32;
use super::routes::{assert_refused, vectors};
use crate::cuda::assert_near;
use crate::support::{Tiny, with};

#[test]
fn an_embedding_is_normalized_and_cut_as_asked() {
    let tiny = Tiny::encoder("qwen3-embedder");
    let server = tiny.launch().start();
    let vector = |fields: Value| vectors(&server, with(&json!({"input": "t5 t6"}), fields)).remove(0);
    let (unit, raw) = (vector(json!({})), vector(json!({"normalize": false})));
    let length = raw.iter().map(|value| value * value).sum::<f32>().sqrt();
    assert!(length > 2.0, "{length}");
    assert_near(&json!(raw.iter().map(|value| value / length).collect::<Vec<_>>()), &json!(unit), 1e-6);
    assert_eq!(vector(json!({"use_activation": false})), raw);
    let predicted = |fields: Value| -> Vec<f32> {
        serde_json::from_value(server.json("/predict", &with(&json!({"inputs": "t5 t6"}), fields))).unwrap()
    };
    assert_eq!(predicted(json!({"normalize": false})), raw);
    assert_eq!(predicted(json!({"parameters": {"normalize_embeddings": false}})), unit);

    for side in ["truncation_side", "truncation_direction"] {
        assert_eq!(vector(json!({"input": "t4 t5 t6", "truncate_prompt_tokens": 4, side: "left"})), unit);
    }
    let usual = json!({"add_special_tokens": true, "embed_dtype": "float32", "endianness": "native", "priority": 0});
    assert_eq!(vector(usual), unit);
    for (name, value) in [
        ("add_special_tokens", json!(false)),
        ("embed_dtype", json!("float16")),
        ("endianness", json!("big")),
        ("padding", json!("max_length")),
        ("input_type", json!("query")),
        ("output_dimension", json!(4)),
    ] {
        assert_refused(&server, "/v1/embeddings", json!({"input": "t5", name: value}), &[name, "not supported"]);
    }
}

#[test]
fn scores_are_raw_and_texts_are_cut_as_asked() {
    let tiny = Tiny::encoder("bert-reranker");
    let server = tiny.launch().start();
    let ranking = json!({"query": "t5", "documents": ["t6 t7"]});
    let rank = |fields: Value| server.json("/v1/rerank", &with(&ranking, fields))["results"][0].clone();
    let score = |fields: Value| rank(fields)["relevance_score"].clone();
    let (usual, logit) = (score(json!({})), score(json!({"raw_scores": true})));
    assert_near(&json!(1.0 / (1.0 + (-logit.as_f64().unwrap()).exp())), &usual, FLOAT32);
    assert_eq!(score(json!({"use_activation": false})), logit);
    assert_eq!(
        score(json!({"documents": ["t9 t6 t7"], "truncate_prompt_tokens": 6, "truncation_side": "left"})),
        usual
    );
    assert!(rank(json!({"return_text": false}))["document"].is_null());
    for name in ["instruction", "max_tokens_per_query", "prompt_name"] {
        assert_refused(&server, "/v1/rerank", with(&ranking, json!({name: "4"})), &[name]);
    }

    let pair = json!({"inputs": {"text": "t5", "text_pair": "t6 t7"}});
    for route in ["/predict", "/"] {
        assert_eq!(server.json(route, &with(&pair, json!({"raw_scores": true})))["score"], logit);
    }
    let cut = server.post("/predict", &json!({"inputs": ["t5", "t6 ".repeat(99)], "truncate": true}));
    assert_eq!(cut.headers()["x-truncated-inputs"], "1");
    assert_eq!(server.post("/v1/rerank", &ranking).headers()["x-truncated-inputs"], "0");
    let zero_shot = json!({"inputs": "t5", "parameters": {"candidate_labels": ["t6", "t7"]}});
    assert_refused(&server, "/predict", zero_shot, &["`candidate_labels`", "hypothesis"]);
}
