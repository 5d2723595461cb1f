//! OpenAI's batch files.

use serde_json::{Value, json};

use super::{BAD_RECORDS, Job, lines};
use crate::support::{Tiny, assert_mentions, column, with};

fn request(id: &str, url: &str, body: Value) -> Value {
    json!({"custom_id": id, "method": "POST", "url": url, "body": with(&json!({"model": "any"}), body)})
}

#[test]
fn each_request_gets_its_response_and_the_same_in_every_run() {
    let tiny = Tiny::parrot();
    let job = Job::new(tiny.folder());
    let tools = json!([{"type": "function", "function": {"name": "look"}}]);
    let chat =
        json!({"messages": [{"role": "user", "content": "A question that fills several blocks"}], "tools": tools});
    let drawn = json!({"prompt": "x", "n": 2, "temperature": 1, "max_tokens": 3, "logit_bias": {"0": -100}});
    let requests = [
        request("chat", "/v1/chat/completions", chat.clone()),
        request("again", "/chat/completions", chat.clone()),
        request("drawn", "/v1/completions", drawn),
        request("response", "/v1/responses", json!({"input": "Hi", "tools": [{"type": "function", "name": "look"}]})),
        request("wrong", "/v1/chat/completions", with(&chat, json!({"top_p": 7}))),
        request("stream", "/v1/chat/completions", with(&chat, json!({"stream": true}))),
        request("images", "/v1/images/generations", json!({})),
    ];
    job.write("in.jsonl", lines(&requests) + "{\n");
    let run = |places| job.run(&format!("--input in.jsonl --max-new-tokens 20 --max-concurrent-requests {places}"));
    let (ran, crowded) = (run(128).ends_with(BAD_RECORDS), run(2));
    assert_eq!(ran.stdout, crowded.stdout);

    let rows = ran.rows();
    assert_eq!(column(&rows[..7], "/custom_id"), column(&requests, "/custom_id"));
    assert_eq!(json!(column(&rows, "/response/status_code")), json!([200, 200, 200, 200, 400, null, null, null]));
    assert_eq!(Vec::from_iter(rows[0].as_object().unwrap().keys()), ["id", "custom_id", "response", "error"]);
    assert!(rows[0]["error"].is_null() && rows[0]["id"] != rows[1]["id"]);
    let message = &rows[0]["response"]["body"]["choices"][0]["message"];
    assert_eq!(message["content"], "On it.");
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);
    assert_eq!(rows[2]["response"]["body"]["usage"]["completion_tokens"], 6);
    assert_eq!(rows[3]["response"]["body"]["max_output_tokens"], 20);
    for (row, words) in rows[4..].iter().zip(["line 5: `top_p`", "line 6: `stream`", "line 7: `url`", "line 8: "]) {
        assert_mentions(row["error"]["message"].as_str().unwrap(), &[words]);
    }
    job.run("--input in.jsonl --output out.csv").assert_refused_at_once(&["OpenAI", ".jsonl"]);
    job.run("--input in.jsonl --system x").assert_refused_at_once(&["--system", "OpenAI"]);
}
