//! Ten minutes of mixed load under dying shards. It is too long for CI:
//! `cargo test --release --workspace --test integration chaos -- --ignored --nocapture`

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::shards::account;
use crate::support::{Launch, SMOLLM2, Server, column, with};

const KILLS: usize = 20;
const BETWEEN_KILLS: Duration = Duration::from_secs(30);
const CLIENTS: usize = 6;
const CHAT: &str = "/v1/chat/completions";

/// Each with its route. Those that sample have a seed.
fn requests() -> Vec<(&'static str, Value)> {
    let story =
        |topic: usize| format!("Day {topic}.{} Then", " The miller sold three bags of flour.".repeat(topic * 4));
    let schema = json!({"type": "object", "properties": {"bags": {"type": "integer"}, "why": {"type": "string"}}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "sale", "schema": schema}});
    let of_topic = |topic: usize| {
        let tgi = |more| json!({"inputs": story(topic), "parameters": with(&json!({"max_new_tokens": 60}), more)});
        let chat = json!({"messages": [{"role": "user", "content": story(topic)}], "max_tokens": 50, "seed": topic});
        [
            ("/generate_stream", tgi(json!({"ignore_eos": true}))),
            ("/generate_stream", tgi(json!({"do_sample": true, "seed": topic, "top_n_tokens": 3}))),
            ("/generate_stream", tgi(json!({"num_beams": 3, "no_repeat_ngram_size": 3}))),
            ("/generate", tgi(json!({"decoder_input_details": true, "stop": ["flour"]}))),
            (CHAT, with(&chat, json!({"n": 3, "logprobs": true}))),
            (CHAT, with(&chat, json!({"response_format": format, "stream": true}))),
        ]
    };
    (1..=5).flat_map(of_topic).collect()
}

/// All of a reply that does not depend on the time or the cache, logprobs included.
fn reply(server: &Server, (route, body): &(&str, Value)) -> Value {
    match (*route, body["stream"] == true) {
        (CHAT, true) => column(&Vec::from_iter(server.events(route, body)), "/choices").into(),
        (CHAT, false) => server.json(route, body)["choices"].take(),
        ("/generate", _) => server.json(route, body),
        _ => server.events(route, body).collect(),
    }
}

#[test]
#[ignore = "takes ten minutes"]
fn no_reply_changes_and_memory_stays_level_while_a_shard_is_killed_every_thirty_seconds() {
    let (server, requests) = (Launch::new(SMOLLM2).flags("--max-batch-total-tokens 1024").start(), requests());
    let calm: Vec<Value> = requests.iter().map(|request| reply(&server, request)).collect();
    let (next, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = || {
        while !is_over.load(Ordering::Relaxed) {
            let index = next.fetch_add(1, Ordering::Relaxed) * 7 % requests.len();
            assert_eq!(reply(&server, &requests[index]), calm[index], "{:?}", requests[index]);
        }
    };
    let memory: Vec<[f64; 2]> = std::thread::scope(|scope| {
        (0..CLIENTS).for_each(|_| drop(scope.spawn(client)));
        let kill = |_| {
            std::thread::sleep(BETWEEN_KILLS);
            let shard = server.shard_pids()[0];
            let memory = [server.pid(), shard].map(|pid| (account(pid, "smaps_rollup", "Pss:") / 1024.0).round());
            Server::signal(shard, Signal::KILL);
            memory
        };
        ((0..KILLS).map(kill).collect(), is_over.store(true, Ordering::Relaxed)).0
    });
    let [restarts, preemptions] = ["penstock_shard_restarts", "penstock_preemptions"].map(|name| server.metric(name));
    println!("{next:?} replies, {restarts} restarts, {preemptions} preemptions; MiB of launcher and shard: {memory:?}");
    assert_eq!(restarts, KILLS as f64);
    let (early, late) = memory.split_at(KILLS / 2);
    for process in 0..2 {
        let peak = |samples: &[[f64; 2]]| samples.iter().map(|it| it[process]).fold(0.0, f64::max);
        assert!(peak(late) <= 1.05 * peak(early));
    }
}
