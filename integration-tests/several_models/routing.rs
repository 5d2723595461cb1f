//! Which model answers, on every API, and what the metrics say of it.

use serde_json::{Value, json};

use super::{entry, get, listed, metric, request, serve, tokens, tokens_alone};
use crate::support::{Server, Tiny, assert_mentions, column, eventually, list, with};

const TEMPLATE: &str = "{% for message in messages %}{{ message.content }} {% endfor %}";

fn four() -> (Server, [Tiny; 4]) {
    let tinies = [Tiny::encoder("bert"), Tiny::new("llama"), Tiny::new("qwen3"), Tiny::encoder("bert-reranker")];
    let names = ["embedder", "llama", "qwen", "reranker"];
    let models = names.iter().zip(&tinies).map(|(name, tiny)| entry(name, tiny, json!({"chat-template": TEMPLATE})));
    (serve(&Vec::from_iter(models), ""), tinies)
}

/// Each route that takes `model`, with a body for it.
fn routes() -> Vec<(&'static str, Value)> {
    let chat = json!({"messages": [{"role": "user", "content": "t5 t6"}], "max_tokens": 2});
    let (tgi, prompt) = (request(Value::Null), json!({"prompt": "t5 t6", "max_tokens": 2}));
    let input = json!({"input": "t5 t6", "max_output_tokens": 2});
    let with_body = |body: &Value, routes: &[&'static str]| Vec::from_iter(routes.iter().map(|&it| (it, body.clone())));
    [
        with_body(&tgi, &["/", "/generate", "/generate_stream", "/tokenize", "/invocations"]),
        with_body(&prompt, &["/v1/completions", "/tokenize", "/invocations"]),
        with_body(&chat, &["/v1/chat/completions", "/chat_tokenize", "/v1/messages", "/v1/messages/count_tokens"]),
        with_body(&input, &["/v1/responses", "/v1/responses/input_tokens"]),
        with_body(&json!({"tokens": [5]}), &["/detokenize"]),
    ]
    .concat()
}

#[test]
fn every_route_goes_to_the_model_that_is_named_and_refuses_an_unknown_one() {
    let (server, [_, llama, qwen, _]) = four();
    assert_eq!([tokens(&server, "llama"), tokens(&server, "qwen")], [tokens_alone(&llama), tokens_alone(&qwen)]);
    assert_eq!(tokens(&server, qwen.folder().to_str()), tokens(&server, "qwen"));

    for (route, body) in routes() {
        let counter = format!("penstock_http_requests{{route=\"{route}\",status=\"200\",model=\"qwen\"}}");
        let before = server.metric(&counter);
        let reply = server.post(route, &with(&body, json!({"model": "qwen"})));
        assert_eq!(reply.status(), 200, "{route}: {}", reply.text().unwrap());
        reply.text().unwrap();
        eventually(route, || server.metric(&counter) > before);

        let reply = server.post(route, &with(&body, json!({"model": "qwe"})));
        assert_eq!(reply.status(), 404, "{route}");
        assert_mentions(&reply.text().unwrap(), &["`qwe`", "`embedder`, `llama`, `qwen`, `reranker`"]);
    }
    for route in
        ["/v1/embeddings", "/v1/rerank", "/score", "/predict", "/v2/models/qwe/generate", "/v2/models/qwe/infer"]
    {
        assert_eq!(server.post(route, &json!({"model": "qwe"})).status(), 404, "{route}");
    }
    for route in ["/info?model=qwe", "/health?model=qwe", "/v1/models/qwe", "/v2/models/qwe/ready"] {
        assert_eq!(server.get(route).status(), 404, "{route}");
    }
    let refusal: Value = server.post("/v1/completions", &json!({"model": "qwe", "prompt": "t5"})).json().unwrap();
    assert_eq!([&refusal["error"]["code"], &refusal["error"]["param"]], ["model_not_found", "model"]);
    assert_mentions(&server.post("/generate", &request(7)).text().unwrap(), &["`model` must be a string"]);
    assert_mentions(&server.post("/generate", &request("embedder")).text().unwrap(), &["embeds text"]);
}

#[test]
fn a_request_that_names_no_model_gets_the_first_that_suits_its_route() {
    let (server, _tinies) = four();
    for unnamed in [Value::Null, "tgi".into(), "".into()] {
        assert_eq!(tokens(&server, unnamed), tokens(&server, "llama"));
    }
    assert_eq!(server.json("/v1/embeddings", &json!({"input": "t5"}))["model"], "embedder");
    assert_eq!(server.json("/v1/rerank", &json!({"query": "t5", "documents": ["t6"]}))["model"], "reranker");

    assert_eq!(listed(&server, "id"), ["embedder", "llama", "qwen", "reranker"]);
    assert_eq!(
        listed(&server, "task"),
        ["feature-extraction", "text-generation", "text-generation", "text-classification"]
    );
    assert_eq!(
        [&get(&server, "/info")["task"], &get(&server, "/info?model=qwen")["task"]],
        ["feature-extraction", "text-generation"]
    );
}

#[test]
fn kserve_goes_by_the_path_and_sagemaker_by_the_header_or_each_record() {
    let (server, _tinies) = four();
    let text = |name: &str| server.json("/generate", &request(name))["generated_text"].take();
    assert_ne!(text("llama"), text("qwen"));
    for name in ["llama", "qwen"] {
        let reply =
            server.json(&format!("/v2/models/{name}/generate"), &json!({"text_input": "t5 t6 t7", "max_tokens": 6}));
        assert_eq!(reply["model_name"], name);
        assert_eq!(reply["text_output"], format!("t5 t6 t7{}", text(name).as_str().unwrap()));
    }
    assert_eq!(column(list(&server.json("/v2/repository/index", &json!({}))), "/name"), listed(&server, "id"));

    let record = |name: Value| json!({"model": name, "inputs": "t5 t6 t7", "parameters": {"max_new_tokens": 6, "return_full_text": false}});
    let call = server.request("/invocations").header("x-amzn-sagemaker-target-model", "qwen");
    assert_eq!(
        call.json(&record(Value::Null)).send().unwrap().json::<Value>().unwrap()[0]["generated_text"],
        text("qwen")
    );
    let replies =
        server.json("/invocations", &["qwen", "qwe", "llama"].map(|name| record(name.into())).as_slice().into());
    assert_eq!(column(list(&replies), "/0/generated_text"), [text("qwen"), Value::Null, text("llama")]);
    assert_mentions(&replies[1].to_string(), &["no model `qwe`"]);
}

#[test]
fn each_models_metrics_have_its_label() {
    let (server, _tinies) = four();
    _ = ["qwen", "qwen", "llama"].map(|name| tokens(&server, name));
    server.json("/v1/embeddings", &json!({"input": "t5"}));
    assert_eq!(server.post("/generate", &json!({"model": "llama", "inputs": 3})).status(), 422);
    let counts = |name: &str| ["embedder", "llama", "qwen", "reranker"].map(|model| metric(&server, name, model));
    eventually("all are counted", || counts("tgi_request_count") == [1.0, 2.0, 2.0, 0.0]);
    assert_eq!(counts("tgi_request_success"), [1.0, 1.0, 2.0, 0.0]);
    assert_eq!(counts("penstock_model_loaded"), [1.0; 4]);

    let text = server.get("/metrics").text().unwrap();
    assert!(text.contains("vllm:num_requests_running{engine=\"0\",model_name=\"qwen\",model=\"qwen\"} 0"));
    let of_the_server = ["#", "penstock_http_requests", "penstock_router_"];
    for line in text.lines().filter(|line| !line.is_empty() && !of_the_server.iter().any(|it| line.starts_with(it))) {
        assert!(line.contains("model=\""), "{line}");
    }
}
