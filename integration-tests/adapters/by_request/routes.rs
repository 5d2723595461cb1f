//! Every way to name an adapter.

use serde_json::{Value, json};

use super::{PROMPT, beside, copy, refusal, scaled, tokens};
use crate::support::{Launch, Tiny, assert_mentions, list, with};

const TEMPLATE: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

#[test]
fn every_route_that_generates_takes_an_adapter() {
    let (adapter, base) = Tiny::adapter("lora-llama");
    let launch = |launch: Launch| launch.env("CHAT_TEMPLATE", TEMPLATE).flags("--served-model-name base").start();
    let (merged, server) = (launch(adapter.launch()), launch(beside(base.launch(), &[("org/tuned", &adapter)])));
    let (greedy, messages) = (json!({"max_tokens": 8, "temperature": 0}), json!([{"role": "user", "content": PROMPT}]));
    let of_tgi = json!({"inputs": PROMPT, "parameters": {"max_new_tokens": 8}});
    for (route, body, text) in [
        ("/generate", of_tgi.clone(), "/generated_text"),
        ("/invocations", with(&greedy, json!({"prompt": PROMPT})), "/choices/0/text"),
        ("/v1/completions", with(&greedy, json!({"prompt": PROMPT})), "/choices/0/text"),
        ("/v1/chat/completions", with(&greedy, json!({"messages": messages})), "/choices/0/message/content"),
        ("/v1/messages", with(&greedy, json!({"messages": messages})), "/content/0/text"),
        ("/v1/responses", with(&greedy, json!({"input": PROMPT})), "/output/0/content/0/text"),
    ] {
        let expected = merged.json(route, &with(&body, json!({"model": "base"}))).pointer(text).unwrap().clone();
        let ask = |more: Value| server.json(route, &with(&body, more)).pointer(text).unwrap().clone();
        assert_eq!(ask(json!({"model": "org/tuned"})), expected, "{route}");
        assert_ne!(ask(json!({"model": "base"})), expected, "{route}");
        let (status, text) = refusal(&server, route, with(&body, json!({"model": "org/tuner"})));
        assert!(status == 404 && text.contains("org/tuned"), "{route}: {status} {text}");
    }

    let expected = merged.json("/generate", &of_tgi)["generated_text"].take();
    let by_id = json!({"inputs": PROMPT, "parameters": {"max_new_tokens": 8, "adapter_id": "org/tuned"}});
    assert_eq!(server.events("/generate_stream", &by_id).last().unwrap()["generated_text"], expected);
    assert_eq!(
        server.json("/invocations", &json!([by_id, by_id]))[1].to_string().matches(expected.as_str().unwrap()).count(),
        1
    );
    let of_triton = json!({"text_input": PROMPT, "max_tokens": 8, "exclude_input_in_output": true});
    let by_name = with(&of_triton, json!({"lora_name": "org/tuned"}));
    assert_eq!(server.json("/v2/models/base/generate", &by_name)["text_output"], expected);
    assert_eq!(server.json("/v2/models/org%2Ftuned/generate", &of_triton)["text_output"], expected);
    assert_eq!(tokens(&server, Some("base")), tokens(&server, None));
    assert_eq!(refusal(&merged, "/generate", by_id).0, 404);

    for route in ["", "/ready", "/config"].map(|end| format!("/v2/models/org/tuned{end}")) {
        assert_eq!(server.get(&route).status(), 200, "{route}");
    }
    let targeted = server.request("/invocations").header("X-Amzn-SageMaker-Target-Model", "base");
    let reply = targeted.json(&with(&of_tgi, json!({"model": "org/tuned"}))).send().unwrap();
    assert_mentions(&reply.text().unwrap(), &["`model`", "Target-Model"]);
    let beside_inputs = server.json("/invocations", &with(&of_tgi, json!({"adapter_id": "org/tuned"})));
    assert_eq!(beside_inputs[0]["generated_text"], format!("{PROMPT}{}", expected.as_str().unwrap()));

    let listed: Value = server.get("/v1/models").json().unwrap();
    let parents = Vec::from_iter(list(&listed["data"]).iter().map(|it| json!([it["id"], it["parent"]])));
    assert_eq!(parents, [json!(["base", null]), json!(["org/tuned", "base"])]);
    assert_eq!(server.get("/v1/models/org/tuned").json::<Value>().unwrap(), listed["data"][1]);
}

#[test]
fn vllms_command_line_names_them_too_and_two_names_must_agree() {
    let ((first, base), second) = (Tiny::adapter("lora-llama"), scaled("lora-llama", -1.0));
    let modules = format!("a={} {}", first.folder().display(), json!({"name": "b", "path": second.folder()}));
    let flags = format!("serve {} --enable-lora --max-lora-rank 64 --lora-modules {modules}", base.folder().display());
    let (server, plain) = (
        Launch::bare().without_env("HOSTNAME").flags(&flags).flags("--port 0").start(),
        beside(base.launch(), &[("b", &second)]).start(),
    );
    assert_eq!(tokens(&server, Some("b")), tokens(&plain, Some("b")));
    let (status, text) = refusal(&server, "/v1/completions", json!({"prompt": "t1", "model": "a", "adapter_id": "b"}));
    assert!(status == 400 && text.contains("adapter_id"), "{status} {text}");
    let same = beside(base.launch(), &[("a", &first)]).flags("--served-model-name a");
    assert_mentions(&same.refusal(), &["`a`", "a model and an adapter"]);
    assert_mentions(&beside(base.launch(), &[("tgi", &first)]).refusal(), &["`tgi`", "another name"]);
}

#[test]
fn a_batch_file_names_them_and_does_not_resume_with_other_ones() {
    let ((adapter, base), folder) = (Tiny::adapter("lora-llama"), tempfile::tempdir().unwrap());
    let line = |model: &str| {
        let body = json!({"model": model, "prompt": PROMPT, "max_tokens": 8});
        json!({"custom_id": model, "url": "/v1/completions", "body": body}).to_string() + "\n"
    };
    let [input, output] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name));
    std::fs::write(&input, ["tuned", "tgi", "other"].map(line).concat()).unwrap();
    let run = || {
        let launch = beside(Launch::with_subcommand(Some("batch"), base.folder()), &[("tuned", &adapter)]);
        let ran = launch.command().arg("--input").arg(&input).arg("--output").arg(&output).output().unwrap();
        String::from_utf8(ran.stderr).unwrap()
    };
    let log = run();
    let rows = std::fs::read_to_string(&output).expect(&log);
    let rows = Vec::from_iter(rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()["response"].take()));
    let body = json!({"prompt": PROMPT, "max_tokens": 8, "temperature": 0});
    for (row, alone) in rows.iter().zip([&adapter, &base]) {
        assert_eq!(row["body"]["choices"], alone.launch().start().json("/v1/completions", &body)["choices"]);
    }
    assert_eq!(rows[2]["status_code"], 404);

    copy(&scaled("lora-llama", 2.0), adapter.folder());
    assert_mentions(&run(), &["another model", "tuned"]);
}
