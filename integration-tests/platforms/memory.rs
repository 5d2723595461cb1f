//! What a request holds while it waits for the model.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Server, Tiny, eventually, with};

fn resident_megabytes(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    kilobytes.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

#[test]
fn a_waiting_request_does_not_keep_its_parsed_body() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    let server = tiny.launch().start();
    // Parsed, it takes 70 MB.
    let padding = json!({"padding": vec![0; 990_000], "max_tokens": 1, "max_new_tokens": 1});
    let padded = |fields| with(&padding, fields);
    let chat = json!({"model": "any", "messages": [{"role": "user", "content": "t5"}]});
    let text = json!([{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["t5"]}]);
    let requests = [
        ("/v1/completions", padded(json!({"prompt": "t5"})).to_string()),
        ("/v1/chat/completions", padded(chat.clone()).to_string()),
        ("/v1/messages", padded(chat).to_string()),
        ("/v1/responses", padded(json!({"input": "t5"})).to_string()),
        ("/invocations", json!({"inputs": "t5", "parameters": padding}).to_string()),
        ("/v2/models/any/generate_stream", padded(json!({"text_input": "t5"})).to_string()),
        ("/v2/models/ensemble/infer", json!({"inputs": text, "parameters": padding}).to_string()),
    ];
    let (before, shard) = (resident_megabytes(&server), server.shard_pids()[0]);
    Server::signal(shard, Signal::STOP);
    let held = std::thread::scope(|scope| {
        let mut calls = Vec::new();
        for (route, body) in requests {
            let request = server.request(route).body(body);
            calls.push(scope.spawn(|| request.send().unwrap().status()));
            eventually(route, || server.metric("tgi_request_count") >= calls.len() as f64);
        }
        let held = resident_megabytes(&server).saturating_sub(before);
        Server::signal(shard, Signal::CONT);
        calls.into_iter().for_each(|call| assert_eq!(call.join().unwrap(), 200));
        held
    });
    assert!(held < 60, "{held} MB");
}
