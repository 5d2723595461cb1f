//! Ten minutes of mixed load on three models and twenty adapters, under dying shards. It is too long for CI:
//! `cargo test --release --workspace --test integration chaos -- --ignored --nocapture`
//!
//! `CHAOS_KILLS` sets another number of kills than twenty, for a shorter or a longer run.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Map, Value, json};

use crate::several_models::{metric, serve};
use crate::shards::account;
use crate::support::tiny::tensors;
use crate::support::{SMOLLM2, Server, Tiny, at_once, column, eventually, with};

const KILLS: usize = 20;
const BETWEEN_KILLS: Duration = Duration::from_secs(30);
const CLIENTS: usize = 8;
const CHAT: &str = "/v1/chat/completions";
const EMBEDDINGS: &str = "/v1/embeddings";
const MODELS: [&str; 3] = ["chat", "translator", "embedder"];
const CHAT_ADAPTERS: usize = 14;
const TRANSLATOR_ADAPTERS: usize = 6;

/// Saves so many adapters in `scratch`, each of another rank, and returns them as `--lora-adapters` lists them. A module
/// is given with its outputs and inputs.
fn adapters(scratch: &Tiny, model: &str, count: usize, modules: &[(String, [usize; 2])]) -> Vec<String> {
    let targets: HashSet<_> = modules.iter().filter_map(|(module, _)| module.rsplit('.').next()).collect();
    let save = |number: usize| {
        let (name, rank) = (format!("{model}-{number}"), 2 + number);
        let pair = |(module, [outputs, inputs]): &(String, [usize; 2])| {
            [("A", [rank, *inputs]), ("B", [*outputs, rank])]
                .map(|(half, shape)| (format!("base_model.model.{module}.lora_{half}.weight"), json!(shape)))
        };
        let shapes = Map::from_iter(modules.iter().flat_map(pair));
        scratch.save(&format!("{name}/adapter_model.safetensors"), &tensors(&shapes.into()));
        let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 0.2, "target_modules": targets});
        scratch.write(&format!("{name}/adapter_config.json"), config.to_string());
        format!("{name}={}", scratch.path(&name).display())
    };
    (0..count).map(save).collect()
}

fn start(scratch: &Tiny) -> Server {
    let of_chat = (0..30).flat_map(|layer| {
        [("self_attn.v_proj", [192, 576]), ("mlp.down_proj", [576, 1536])]
            .map(|(module, shape)| (format!("model.layers.{layer}.{module}"), shape))
    });
    let of_translator = (0..6).flat_map(|block| {
        [("encoder", "0.SelfAttention"), ("decoder", "0.SelfAttention"), ("decoder", "1.EncDecAttention")]
            .map(|(stack, attention)| (format!("{stack}.block.{block}.layer.{attention}.v"), [512, 512]))
    });
    let [chat, translator, embedder] = MODELS;
    let models = [
        json!({"model-id": SMOLLM2, "served-model-name": chat,
            "lora-adapters": adapters(scratch, chat, CHAT_ADAPTERS, &Vec::from_iter(of_chat))}),
        json!({"model-id": "t5-small", "served-model-name": translator,
            "lora-adapters": adapters(scratch, translator, TRANSLATOR_ADAPTERS, &Vec::from_iter(of_translator))}),
        json!({"model-id": "sentence-transformers/all-MiniLM-L6-v2", "served-model-name": embedder}),
    ];
    serve(&models, "--max-batch-total-tokens 1024")
}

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
    // Half of the requests go to the base, and each of the others to the next adapter.
    let naming = |model: &'static str, adapters: usize| {
        move |(index, (route, body)): (usize, (&'static str, Value))| {
            let name =
                if index % 2 == index / 6 % 2 { model.into() } else { format!("{model}-{}", index / 2 % adapters) };
            (route, with(&body, json!({"model": name})))
        }
    };
    let translation = |topic: usize| {
        let inputs = format!("translate English to German: {}", story(topic % 4));
        let parameters = json!({"max_new_tokens": 40, "num_beams": 1 + topic % 3});
        ("/generate_stream", json!({"inputs": inputs, "parameters": parameters}))
    };
    let embedding = |topic| (EMBEDDINGS, json!({"model": MODELS[2], "input": Vec::from_iter((0..topic).map(story))}));
    let chats = (1..=5).flat_map(of_topic).enumerate().map(naming(MODELS[0], CHAT_ADAPTERS));
    let translations = (0..12).map(translation).enumerate().map(naming(MODELS[1], TRANSLATOR_ADAPTERS));
    chats.chain(translations).chain((1..=8).map(embedding)).collect()
}

/// All of a reply that does not depend on the time or the cache, logprobs included.
fn reply(server: &Server, (route, body): &(&str, Value)) -> Value {
    match (*route, body["stream"] == true) {
        (CHAT, true) => column(&Vec::from_iter(server.events(route, body)), "/choices").into(),
        (CHAT, false) => server.json(route, body)["choices"].take(),
        ("/generate" | EMBEDDINGS, _) => server.json(route, body),
        _ => server.events(route, body).collect(),
    }
}

/// The MiB of the launcher, and of all its shards.
fn memory(server: &Server) -> [f64; 2] {
    let of = |pid: u32| (account(pid, "smaps_rollup", "Pss:") / 1024.0).round();
    [of(server.pid()), server.shard_pids().into_iter().map(of).sum()]
}

#[test]
#[ignore = "takes ten minutes"]
fn no_reply_changes_and_memory_stays_level_while_a_shard_is_killed_every_thirty_seconds() {
    let kills = std::env::var("CHAOS_KILLS").map_or(KILLS, |kills| kills.parse().unwrap());
    let (scratch, requests) = (Tiny::new("t5"), requests());
    let server = start(&scratch);
    let names = HashSet::<String>::from_iter(requests.iter().map(|(_, body)| body["model"].to_string()));
    let probe = |name: &String| {
        let body = json!({"model": name.trim_matches('"'), "inputs": "Day 1.", "parameters": {"max_new_tokens": 2, "details": true}});
        server.post("/generate", &body).text().unwrap()
    };
    let answers = HashSet::<String>::from_iter(at_once(&Vec::from_iter(names), probe));
    assert_eq!(answers.len(), MODELS.len() + CHAT_ADAPTERS + TRANSLATOR_ADAPTERS, "each name has its own answer");

    let calm: Vec<Value> = requests.iter().map(|request| reply(&server, request)).collect();
    let (next, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = || {
        while !is_over.load(Ordering::Relaxed) {
            let index = next.fetch_add(1, Ordering::Relaxed) * 7 % requests.len();
            assert_eq!(reply(&server, &requests[index]), calm[index], "{:?}", requests[index]);
        }
    };
    let samples: Vec<[f64; 2]> = std::thread::scope(|scope| {
        (0..CLIENTS).for_each(|_| drop(scope.spawn(client)));
        let mut by_age = server.shard_pids();
        let kill = |_| {
            std::thread::sleep(BETWEEN_KILLS);
            let (sample, shards) = (memory(&server), server.shard_pids());
            let new = Vec::from_iter(shards.into_iter().filter(|shard| !by_age.contains(shard)));
            by_age.extend(new);
            Server::signal(by_age.remove(0), Signal::KILL);
            sample
        };
        ((0..kills).map(kill).collect(), is_over.store(true, Ordering::Relaxed)).0
    });
    let each = |name: &str| MODELS.map(|model| metric(&server, name, model));
    eventually("each kill is a restart", || each("penstock_shard_restarts").iter().sum::<f64>() == kills as f64);
    let [restarts, preemptions] = ["penstock_shard_restarts", "penstock_preemptions"].map(each);
    println!("{next:?} replies; {MODELS:?} had {restarts:?} restarts and {preemptions:?} preemptions");
    println!("MiB of the launcher and of the shards, before each kill: {samples:?}");
    let [after_a_minute, at_the_end] = [samples[1], samples[kills - 1]];
    assert!(after_a_minute.iter().zip(at_the_end).all(|(early, late)| late <= 1.05 * early));
}
