//! A vector is the same in any company, on any number of shards, and after they die.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FLOAT32, assert_recorded, words};
use crate::support::{Server, Tiny, at_once, eventually, list};

fn answers(server: &Server, texts: &[String]) -> Vec<Value> {
    list(&server.json("/predict", &json!({"inputs": texts, "parameters": {"top_k": null}}))).to_vec()
}

#[test]
fn a_vector_does_not_depend_on_its_batch() {
    // More than one pass takes, with lengths on both sides of a block's.
    let texts: Vec<String> = (0..300).map(|index| words(if index % 8 == 0 { index % 37 } else { index % 3 })).collect();
    for (name, flags) in [
        ("bert-pooled", "--max-batch-prefill-tokens 4000"),
        ("mpnet-classifier", "--dtype bfloat16"),
        ("t5-encoder", "--quantize int8 --max-batch-prefill-tokens 7"),
        ("roberta-classifier", "--quantize int4 --num-shard 2"),
        ("bart-classifier", "--max-batch-prefill-tokens 4000"),
        ("t5-classifier", "--quantize int4 --num-shard 2"),
        ("qwen3-embedder", "--quantize int8"),
    ] {
        let tiny = Tiny::encoder(name);
        let server = tiny.launch().flags(flags).start();
        let together = answers(&server, &texts);
        let alone: Vec<_> = texts.chunks(1).step_by(8).flat_map(|text| answers(&server, text)).collect();
        assert!(together.iter().step_by(8).eq(&alone), "{name}");
        let lists: Vec<_> = texts.chunks(47).collect();
        assert!(at_once(&lists, |texts| answers(&server, texts)).concat() == together, "{name}");
    }
}

#[test]
fn shards_and_other_kernels_give_the_recorded_answers() {
    for (name, flags) in [
        ("bert-pooled", "--num-shard 2"),
        ("mpnet-classifier", "--num-shard 3"),
        ("t5-encoder", "--num-shard 2"),
        ("bart-classifier", "--num-shard 2"),
        ("mt5-reranker", "--num-shard 3"),
        ("mixtral-classifier", "--num-shard 2"),
        ("mbart-classifier", "--kernels reference"),
        ("bert-reranker", "--kernels reference"),
        ("bert-pooled", "--kernels portable"),
    ] {
        let tiny = Tiny::encoder(name);
        assert_recorded(&tiny.launch().flags(flags).start(), &tiny.recording, FLOAT32);
    }
}

#[test]
fn a_request_outlives_the_shard_that_dies_under_it() {
    let (tiny, texts) = (Tiny::encoder("bert"), (0..200).map(|index| words(index % 30)).collect::<Vec<_>>());
    let server = tiny.launch().start();
    let (expected, shard) = (answers(&server, &texts), server.shard_pids()[0]);
    // Stopped, it is sure to have the step when it is killed.
    Server::signal(shard, Signal::STOP);
    std::thread::scope(|scope| {
        let asked = scope.spawn(|| answers(&server, &texts));
        eventually("the request runs", || server.metric("tgi_batch_current_size") == 1.0);
        Server::signal(shard, Signal::KILL);
        assert!(asked.join().unwrap() == expected);
    });
    assert_ne!(server.shard_pids(), [shard]);
}
