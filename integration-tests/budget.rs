//! The router's memory budget, and grammars that are slow to compile or to follow.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Launch, SMOLLM2, Server, Tiny, assert_mentions, at_once, column, eventually, list, with};

const TEXT: &str = "/v1/completions";
const HELD: &str = r#"penstock_router_memory_bytes{part="held"}"#;
const WORK: &str = r#"penstock_router_memory_bytes{part="work"}"#;
const MIB: usize = 1 << 20;

fn small() -> Value {
    json!({"prompt": "t5", "max_tokens": 2, "ignore_eos": true})
}

/// Sends the start of a `body` of so many bytes.
fn begin(server: &Server, route: &str, key: &str, length: usize, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", server.port.unwrap())).unwrap();
    write!(stream, "POST {route} HTTP/1.1\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n\r\n{body}").unwrap();
    stream
}

fn status(stream: &mut TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

fn padded(bytes: usize) -> String {
    small().to_string() + &" ".repeat(bytes)
}

fn send(server: &Server, key: &str, body: String) -> (u16, String) {
    let reply = server.request(TEXT).header("x-api-key", key).body(body).send().unwrap();
    (reply.status().as_u16(), reply.text().unwrap())
}

fn until_all_is_free(server: &Server) {
    eventually("all memory is given back", || server.metric(HELD) + server.metric(WORK) == 0.0);
}

#[test]
fn bodies_that_never_end_keep_out_neither_small_requests_nor_another_key() {
    let tiny = Tiny::new("llama");
    // Any request may fill 36 MiB of this, and a small one or one of a key that holds under 6 MiB somewhat more.
    let server = tiny.launch().flags(&format!("--api-key one two --max-router-memory {}", 64 * MIB)).start();
    assert_eq!(server.metric("penstock_router_memory_limit_bytes"), (64 * MIB) as f64);
    let body = padded(3 * MIB / 2 - 4096);
    let slow: Vec<_> = (0..24).map(|_| begin(&server, TEXT, "one", body.len() + 1, &body)).collect();
    eventually("the bodies are counted", || server.metric(HELD) == (36 * MIB) as f64);

    let (refused, reason) = send(&server, "one", padded(MIB + 4096));
    assert_eq!(refused, 429);
    assert_mentions(&reason, &["--max-router-memory"]);
    assert_eq!(server.metric("penstock_router_memory_refusals"), 1.0);
    assert_eq!(send(&server, "one", padded(0)).0, 200);
    assert_eq!(send(&server, "two", body.clone()).0, 200);
    drop(slow);
    until_all_is_free(&server);
    assert_eq!(send(&server, "one", body).0, 200);
}

#[test]
fn what_could_never_fit_is_refused_by_name_and_gives_all_back() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags(&format!("--max-router-memory {}", 4 * MIB)).start();
    let ids = json!(vec![5; 100_000]);
    let scored = json!({"prompt": vec![vec![5; 30]; 100], "max_tokens": 1, "prompt_logprobs": 20});
    let listed = json!({"n": 100, "max_tokens": 30, "logprobs": 20, "temperature": 1});
    let echoed = json!({"prompt": "t5 ".repeat(10_000), "truncate_prompt_tokens": 5, "echo": true, "n": 100});
    for (route, body) in [
        (TEXT, json!({"prompt": ids})),
        (TEXT, scored),
        (TEXT, with(&small(), listed.clone())),
        (TEXT, with(&small(), echoed)),
        ("/v1/messages", json!({"messages": [], "metadata": ids})),
        ("/v2/models/any/generate", json!({"text_input": "t5", "unused": ids})),
        ("/invocations", json!({"inputs": "t5", "unused": ids})),
    ] {
        let reply = server.post(route, &body);
        assert_eq!(reply.status(), 413, "{route} {:.80}", body.to_string());
        assert_mentions(&reply.text().unwrap(), &["--max-router-memory"]);
        until_all_is_free(&server);
    }

    // A stream keeps nothing of what has been read, so it can give what a whole reply cannot.
    let streamed = with(&with(&small(), listed), json!({"stream": true}));
    assert_eq!(server.events(TEXT, &streamed).filter(|event| event["choices"][0].is_object()).count(), 3000);
    until_all_is_free(&server);
}

#[test]
fn work_beyond_the_budget_waits_its_turn_and_is_all_answered() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags(&format!("--max-router-memory {}", 32 * MIB)).start();
    let counts = at_once(&[5000, 10, 20_000, 3000, 10, 10_000, 20_000, 700], |&words| {
        let count = |words| list(&server.json("/tokenize", &json!({"inputs": "t5 ".repeat(words)}))).len();
        count(words) - count(1) + 1 == words
    });
    assert_eq!(counts, [true; 8]);
    until_all_is_free(&server);
}

#[test]
fn a_key_that_leaves_large_replies_unread_gets_no_more_of_them() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--api-key one two").start();
    let large = |n| {
        let prompt = format!("t5{}", " ".repeat(MIB / 4));
        with(&small(), json!({"prompt": prompt, "truncate_prompt_tokens": 5, "echo": true, "n": n})).to_string()
    };
    let mut unread = begin(&server, TEXT, "one", large(128).len(), &large(128));
    assert_eq!(status(&mut unread), "200");
    assert!(server.metric(HELD) >= (32 * MIB) as f64);
    eventually("the reply counts as unread", || send(&server, "one", large(5)).0 == 429);
    assert_eq!((send(&server, "one", padded(0)).0, send(&server, "two", large(5)).0), (200, 200));
    drop(unread);
    until_all_is_free(&server);
    assert_eq!(send(&server, "one", large(5)).0, 200);
}

#[test]
fn lists_that_several_prompts_share_hold_for_each() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    let prompts = ["t5 t6", "t7", "t8 t9"];
    let lists =
        json!({"allowed_token_ids": [10, 11, 12, 13], "bad_words": ["t10"], "logit_bias": {"10": 90, "11": 60}});
    for more in [json!({}), json!({"stop": "t11"})] {
        let body = with(&with(&json!({"max_tokens": 4, "temperature": 0}), lists.clone()), more.clone());
        let reply = server.json(TEXT, &with(&body, json!({"prompt": prompts})));
        let expected = if more["stop"].is_null() { "t11 t11 t11 t11" } else { "" };
        let texts = column(list(&reply["choices"]), "/text");
        assert!(texts.iter().all(|text| text.as_str().unwrap().trim() == expected), "{reply}");
    }
}

fn children(server: &Server) -> usize {
    let parent = format!("\nPPid:\t{}\n", server.pid());
    let processes = std::fs::read_dir("/proc").unwrap();
    let statuses = processes.filter_map(|entry| std::fs::read_to_string(entry.ok()?.path().join("status")).ok());
    statuses.filter(|status| status.contains(&parent)).count()
}

#[test]
fn a_grammar_that_times_out_is_killed_and_keeps_no_other_out() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--grammar-timeout 2").start();
    let (idle, ask) =
        (children(&server), |regex: &str| json!({"prompt": "t5", "max_tokens": 2, "guided_regex": regex}));
    // Each class has its case folded one character at a time, and nothing can interrupt that.
    at_once(&[9000, 9001], |&count| {
        let reply = server.post(TEXT, &ask(&format!("(?i){}", r"[\x01-\x{10ffff}]".repeat(count))));
        assert_eq!(reply.status(), 400);
        assert_mentions(&reply.text().unwrap(), &["--grammar-timeout"]);
    });
    eventually("the trials have ended", || children(&server) == idle);
    until_all_is_free(&server);
    server.json(TEXT, &ask("( t[0-9]+){1000}"));
}

#[test]
fn prompts_under_a_slow_grammar_get_the_outputs_that_they_get_alone() {
    let server = Launch::new(SMOLLM2).start();
    // Its lexer has a state for each of the last 30 letters' halves of the alphabet, so every mask finds new ones.
    let body = json!({"max_tokens": 5, "temperature": 0, "guided_regex": r"[a-z ]*[a-m][a-z ]{30}\."});
    let prompts = ["Once upon a", "The miller sold", "Water runs", "In the morning"];
    let texts =
        |prompt: Value| column(list(&server.json(TEXT, &with(&body, json!({"prompt": prompt})))["choices"]), "/text");
    let together = texts(json!(prompts));
    assert_eq!(together, prompts.iter().flat_map(|prompt| texts(json!(prompt))).collect::<Vec<_>>());
    assert!(
        together.iter().flat_map(|text| text.as_str().unwrap().chars()).all(|it| it == ' ' || it.is_ascii_lowercase())
    );
    until_all_is_free(&server);
}
