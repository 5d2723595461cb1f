//! How models divide the memory and the cores.

use serde_json::{Value, json};

use super::{entry, listed, metric, request, serve, tokens, tokens_alone};
use crate::support::{Server, Tiny, assert_mentions, at_once, eventually};

/// What each model is counted for beside its weights and its cache.
const OVERHEAD: usize = 64 << 20;

/// Room for so many tiny `models`, and about `more` bytes for their weights and caches.
fn memory(models: usize, more: usize) -> String {
    format!("--models-memory {}", models * OVERHEAD + more)
}

/// The answer to a prompt that shares no block with another `number`'s.
fn answer(server: &Server, name: &str, number: usize) -> Value {
    let words = [number % 20, number / 20 % 20, number / 400].into_iter().chain(0..20).cycle().take(33);
    let prompt: String = words.map(|word| format!("t{} ", 4 + word)).collect();
    let parameters = json!({"max_new_tokens": 20, "ignore_eos": true, "details": true});
    server.json("/generate", &json!({"model": name, "inputs": prompt, "parameters": parameters}))["details"]["tokens"]
        .take()
}

#[test]
fn a_busy_model_borrows_an_idle_ones_cache_and_gives_it_back_without_changing_a_reply() {
    let tiny = Tiny::new("llama");
    let server = serve(&["a", "b"].map(|name| entry(name, &tiny, json!({}))), &memory(2, 1 << 20));
    let blocks = |name| metric(&server, "penstock_kv_blocks", name);
    let (share, alone) = (blocks("a"), tiny.launch().start());
    assert!(share == blocks("b") && share < 200.0, "{share}");
    let numbers = Vec::from_iter(0..share as usize);
    let expected = Vec::from_iter(numbers.iter().map(|&number| answer(&alone, "a", number)));
    let fill = |name| {
        let answers = numbers.chunks(8).flat_map(|chunk| at_once(chunk, |&number| answer(&server, name, number)));
        assert_eq!(Vec::from_iter(answers), expected);
    };

    fill("a");
    eventually("it has borrowed", || blocks("a") > 1.8 * share);
    assert!(blocks("a") < 2.0 * share);
    fill("a");
    at_once(&["a", "b"], |&name| fill(name));
    eventually("it has given back", || blocks("a") + blocks("b") <= 2.0 * share + 1.0);
    fill("a");
    assert_eq!(["a", "b"].map(|name| metric(&server, "penstock_shard_restarts", name)), [0.0; 2]);
}

#[test]
fn models_that_do_not_fit_together_take_turns_if_they_may_and_otherwise_the_last_fails() {
    let tinies = ["llama", "qwen3", "gpt2"].map(Tiny::new);
    let (names, expected) = (["a", "b", "c"], tinies.each_ref().map(tokens_alone));
    let models = Vec::from_iter(names.iter().zip(&tinies).map(|(name, tiny)| entry(name, tiny, json!({}))));
    let flags = format!("{} --max-batch-total-tokens 64", memory(2, 8 << 20));

    let server = serve(&models, &flags);
    assert_eq!(listed(&server, "status"), ["loaded", "loaded", "failed"]);
    assert_eq!(listed(&server, "task"), ["text-generation"; 3]);
    assert_mentions(&server.post("/generate", &request("c")).text().unwrap(), &["the other models leave"]);

    let server = serve(&models, &format!("{flags} --load-on-demand"));
    for (model, loaded) in
        [(0, [true, false, false]), (1, [true, true, false]), (0, [true, true, false]), (2, [true, false, true])]
    {
        assert_eq!(tokens(&server, names[model]), expected[model]);
        eventually("the one that was idle longest has left", || listed(&server, "loaded") == loaded);
    }
    at_once(&[0, 1, 2, 0, 1, 2], |&model| {
        (0..5).for_each(|_| assert_eq!(tokens(&server, names[model]), expected[model]));
    });
    assert!(server.shard_pids().len() <= 2);
}

#[test]
fn models_that_are_busy_at_once_divide_their_threads_and_answer_as_they_do_alone() {
    let tiny = Tiny::new("llama");
    let models = [entry("a", &tiny, json!({})), entry("b", &tiny, json!({"load-on-demand": true}))];
    let server = serve(&models, "--threads 6");
    let (expected, shard) = (tokens(&server, "a"), server.shard_pids()[0]);
    let threads = || std::fs::read_dir(format!("/proc/{shard}/task")).unwrap().count();
    let alone = threads();
    assert_eq!((tokens(&server, "b"), tokens(&server, "a"), threads()), (expected.clone(), expected.clone(), alone));

    let other = server.shard_pids().into_iter().find(|&pid| pid != shard).unwrap();
    Server::signal(other, rustix::process::Signal::STOP);
    std::thread::scope(|scope| {
        let stepping = scope.spawn(|| tokens(&server, "b"));
        eventually("the other steps", || metric(&server, "tgi_batch_current_size", "b") == 1.0);
        // A pool of three has two threads beside the shard's own.
        assert_eq!((tokens(&server, "a"), threads()), (expected.clone(), alone + 2));
        Server::signal(other, rustix::process::Signal::CONT);
        assert_eq!(stepping.join().unwrap(), expected);
    });
}

#[test]
fn a_checkpoint_that_is_mended_after_the_others_took_the_memory_asks_for_a_restart() {
    let (bad, good) = (Tiny::new("llama"), Tiny::new("llama"));
    bad.write("model.safetensors", "not weights");
    let server = serve(&[entry("bad", &bad, json!({})), entry("good", &good, json!({}))], &memory(2, 1 << 20));
    bad.save("model.safetensors", &bad.tensors);
    let refusal = || server.post("/generate", &request("bad")).text().unwrap();
    eventually("it is tried again", || refusal().contains("the server must be restarted"));
}
