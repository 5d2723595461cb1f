//! A reply does not depend on its company, and a client that leaves costs nothing more.

use serde_json::{Value, json};

use crate::support::{Launch, SMOLLM2, Server, Tiny, at_once, eventually, list, recorded, with};

pub fn requests(inputs: &[&str], extras: &[Value]) -> Vec<(String, Value)> {
    let base = json!({"max_new_tokens": 40, "ignore_eos": true, "top_n_tokens": 2, "decoder_input_details": true});
    inputs
        .iter()
        .flat_map(|inputs| extras.iter().map(|extra| (inputs.to_string(), with(&base, extra.clone()))))
        .collect()
}

/// Alone on one thread with a cold cache, or together, chunked, cached and preempted: the same, bit for bit.
pub fn assert_invariant(launch: impl Fn() -> Launch, pool: usize, requests: &[(String, Value)]) {
    let ask = |server: &Server, (inputs, parameters): &(String, Value)| server.generate(inputs, parameters.clone());
    let server = launch().flags("--threads 1").start();
    let alone: Vec<Value> = requests.iter().map(|request| ask(&server, request)).collect();
    let server =
        launch().flags(&format!("--threads 3 --max-batch-prefill-tokens 23 --max-batch-total-tokens {pool}")).start();
    // On a busy machine a tiny model may answer the first requests before the last have come, so a round can miss.
    let is_preempted = (0..30).any(|round| {
        assert_eq!(at_once(requests, |request| ask(&server, request)), alone);
        round > 0 && server.metric("penstock_preemptions") > 0.0
    });
    assert!(is_preempted, "the pool was too roomy to test preemption");
}

pub fn ways() -> [Value; 3] {
    [
        json!({"decoder_input_details": false}),
        json!({"seed": 5, "temperature": 1.3, "top_p": 0.9}),
        json!({"num_beams": 3}),
    ]
}

fn real_model_is_invariant(name: &str, flags: &str) {
    let recording = recorded(name);
    let inputs: Vec<&str> =
        list(&recording["cases"]).iter().take(2).map(|case| case["inputs"].as_str().unwrap()).collect();
    assert_invariant(
        || Launch::new(recording["model"].as_str().unwrap()).flags(flags),
        256,
        &requests(&inputs, &ways()),
    );
}

#[test]
fn a_decoder_answers_the_same_in_any_batch() {
    real_model_is_invariant("smollm2", "");
}

#[test]
fn an_encoder_decoder_answers_the_same_in_any_batch() {
    real_model_is_invariant("t5-small", "");
}

#[test]
fn shards_answer_the_same_in_any_batch() {
    real_model_is_invariant("t5-small", "--num-shard 2");
}

#[test]
fn a_repeated_prompt_comes_from_the_prefix_cache() {
    let tiny = Tiny::new("llama");
    let (server, body) = (tiny.launch().start(), json!({"prompt": vec![7; 40], "max_tokens": 1}));
    let cached = || server.json("/v1/completions", &body)["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    assert_eq!([cached(), cached()], [0, 32]);
}

fn endless(stream: bool) -> Value {
    json!({"prompt": "Once", "max_tokens": 8000, "ignore_eos": true, "stream": stream})
}

#[test]
fn clients_that_leave_are_cancelled_whether_running_or_queued() {
    let server = Launch::new(SMOLLM2).flags("--max-batch-size 1").start();
    let mut running = server.events("/v1/completions", &endless(true));
    running.next().unwrap();
    let impatient = server.request("/v1/completions").json(&endless(false)).timeout(std::time::Duration::from_secs(1));
    assert!(impatient.send().unwrap_err().is_timeout());
    let queued = server.events("/v1/completions", &endless(true));
    eventually("one request is queued", || server.metric("tgi_queue_size") == 1.0);
    assert!(server.metric("penstock_kv_blocks_in_use") > 0.0);

    drop((running, queued));
    let gauges = ["tgi_queue_size", "tgi_batch_current_size", "penstock_kv_blocks_in_use"];
    eventually("the engine is idle", || gauges.iter().all(|gauge| server.metric(gauge) == 0.0));
    assert_eq!(server.metric("tgi_request_success"), 0.0);
}

#[test]
fn a_full_server_refuses_at_once_and_serves_again_when_there_is_room() {
    let server = Launch::new(SMOLLM2).flags("--max-concurrent-requests 1").start();
    let (running, short) = (
        server.events("/v1/completions", &endless(true)),
        json!({"inputs": "Hi", "parameters": {"max_new_tokens": 1}}),
    );
    let refused = server.post("/generate_stream", &short);
    assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
    assert_eq!(refused.json::<Value>().unwrap(), json!({"error": "Model is overloaded", "error_type": "overloaded"}));
    drop(running);
    eventually("there is room", || server.post("/generate", &short).status() == 200);
    assert!((0..5).all(|_| server.post("/generate", &short).status() == 200), "a reply came before its slot was free");
}

#[test]
fn logits_that_are_not_finite_fail_their_own_request_alone() {
    let mut tiny = Tiny::new("llama-biased");
    let (shape, embedding) = tiny.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding[shape[1]] = f32::NAN;
    tiny.save("model.safetensors", &tiny.tensors);
    let server = tiny.launch().flags("--max-batch-total-tokens 32").start();
    let ask = |prompt: &str| {
        server.post("/v1/completions", &json!({"prompt": prompt, "max_tokens": 9, "logit_bias": {"1": -100}}))
    };
    for _ in 0..3 {
        let poisoned = ask("t5 t1 t6 t7 t8");
        assert!(poisoned.status() == 500 && poisoned.text().unwrap().contains("not finite"));
        assert_eq!(ask("t5").status(), 200);
    }
}

#[test]
fn sliding_windows_let_a_sequence_be_longer_than_the_kv_cache_is_in_every_group() {
    // Seven sliding-window layers and two full ones make five groups of two, of which one is padded.
    let tiny = Tiny::new("gemma3");
    tiny.rename(|name| match (0..3).find(|layer| name.contains(&format!("layers.{layer}."))) {
        Some(layer) => [0, 3, 6].map(|by| name.replace(&format!(".{layer}."), &format!(".{}.", layer + by))).into(),
        None => vec![name.into()],
    });
    let types = (0..9).map(|layer| if layer % 4 == 3 { "full_attention" } else { "sliding_attention" });
    tiny.set("config.json", json!({"num_hidden_layers": 9, "layer_types": Vec::from_iter(types)}));
    let inputs = Vec::from_iter((0..200).map(|at| format!("t{}", 5 + at * 7 % 23))).join(" ");
    let [roomy, tight] = ["", "--max-batch-total-tokens 128 --max-batch-prefill-tokens 16"].map(|flags| {
        tiny.launch().flags(flags).start().generate(&inputs, json!({"max_new_tokens": 40, "ignore_eos": true}))
    });
    assert_eq!(tight, roomy);
}
