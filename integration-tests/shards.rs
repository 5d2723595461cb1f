//! Tensor parallel. `parity` also runs every tiny architecture on two shards.

use rustix::process::Signal;
use serde_json::json;

use crate::parity::check;
use crate::support::{Launch, SMOLLM2, Server, Tiny, assert_mentions, list, recorded};

#[test]
fn heads_split_unevenly_and_key_heads_are_repeated_up_to_a_shard_for_each_query_head() {
    let newer = [("olmo3", 4), ("gemma4", 3), ("falcon-grouped", 3), ("bloom", 4)];
    for (name, shards) in
        [("llama-biased", 3), ("qwen3-moe", 5), ("gpt-oss", 3), ("gemma3", 6), ("t5-gated", 3), ("gpt-neox", 3)]
            .into_iter()
            .chain(newer)
    {
        let tiny = Tiny::new(name);
        tiny.assert_served_by(&tiny.launch().flags(&format!("--num-shard {shards}")).start());
    }
    assert_mentions(&Tiny::new("llama").launch().flags("--num-shard 7").refusal(), &["--num-shard", "7", "at most 6"]);
}

#[test]
fn pickles_and_adapters_are_split_too() {
    let tiny = Tiny::new("t5");
    tiny.pickle("zip");
    tiny.assert_served_by(&tiny.launch().flags("--num-shard 2").start());
    for name in ["lora-gpt2", "lora-embeddings", "lora-gpt-oss"] {
        let (adapter, _base) = Tiny::adapter(name);
        adapter.assert_served_by(&adapter.launch().flags("--sharded true --num-shard 2").start());
    }
}

/// A field of a file under `/proc` for the process `pid`.
pub fn account(pid: u32, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn each_of_two_shards_reads_and_holds_about_half_the_weights() {
    const WEIGHT_BYTES: f64 = 242e6;
    // Its float32 weights fit 16 bits, and are held so.
    const HELD_BYTES: f64 = WEIGHT_BYTES / 2.0;
    let server = Launch::new("t5-small").flags("--num-shard 2").start();
    for pid in server.shard_pids() {
        let (read, held) = (account(pid, "io", "rchar:"), 1024.0 * account(pid, "status", "RssAnon:"));
        assert!(
            (0.49..0.52).contains(&(read / WEIGHT_BYTES)) && (0.49..0.8).contains(&(held / HELD_BYTES)),
            "{read} {held}"
        );
    }
    check(&server, list(&recorded("t5-small")["cases"]), 2e-3);
}

#[test]
fn no_shard_outlives_the_launcher_or_another_shard() {
    for kills_launcher in [true, false] {
        let server = Launch::new(SMOLLM2).flags("--num-shard 3 --max-restarts 0").start();
        let body = json!({"inputs": "Once", "parameters": {"max_new_tokens": 4000, "ignore_eos": true}});
        let mut events = server.events("/generate_stream", &body);
        events.next().unwrap();
        Server::signal(if kills_launcher { server.pid() } else { server.shard_pids()[2] }, Signal::KILL);
        let (status, log) = server.ending();
        assert!(!status.success() && log.contains("a shard was killed") != kills_launcher, "{status}: {log}");
    }
}
