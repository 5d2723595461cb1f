//! The unchanged binary with `--device cuda`, on stand-ins that run the GPU's kernels on the CPU.

mod precision;
mod steps;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::batching::{assert_invariant, requests, ways};
use crate::parity::check;
use crate::prequantized::writer::{FP8, Format, GPTQ, Quantized};
use crate::support::{Launch, MockHub, Server, Tiny, assert_mentions, at_once, eventually, list, with};

const FLOAT32: f64 = 2e-3;
const CARD_BYTES: usize = 64 << 20;
const AT_ONCE: usize = 8;

/// The warm-up is as large as the flags allow, and the stand-ins are slow.
fn small(launch: Launch, kind: &str) -> Launch {
    let launch = launch.on_standins(kind).env("STANDIN_MEMORY", CARD_BYTES.to_string());
    let sequences = format!("--max-concurrent-requests {AT_ONCE} --max-beams 5");
    launch.flags(&sequences).flags("--max-batch-prefill-tokens 32 --max-input-tokens 150")
}

pub fn on_gpu(tiny: &Tiny) -> Launch {
    small(tiny.launch(), "plain")
}

/// Starts the server, and gives a reader of the driver's calls since it became ready.
pub fn traced(launch: Launch) -> (impl Fn() -> String, Server) {
    let trace = NamedTempFile::new().unwrap();
    let server = launch.env("STANDIN_TRACE", trace.path()).start();
    let calls = move || std::fs::read_to_string(trace.path()).unwrap();
    let at_start = calls().len();
    (move || calls().split_off(at_start), server)
}

fn info(server: &Server) -> Value {
    server.get("/info").json().unwrap()
}

/// Up to `most` of the recorded cases, which begin with beams and then prompts of 1, 21 and 150 tokens. So many beams
/// would hold a batch in lockstep, so the others go without them.
fn assert_recorded(tiny: &Tiny, server: &Server, most: usize) {
    let has_beams = |case: &Value| case["parameters"]["num_beams"].as_u64().is_some_and(|beams| beams > 1);
    let (beams, streams): (Vec<_>, _) = list(&tiny.recording["cases"]).iter().take(most).cloned().partition(has_beams);
    beams.chunks(AT_ONCE).chain(streams.chunks(AT_ONCE)).for_each(|cases| check(server, cases, FLOAT32));
}

/// The same, but that numbers may differ by `tolerance`.
#[track_caller]
pub fn assert_near(got: &Value, expected: &Value, tolerance: f64) {
    fn is_near(got: &Value, expected: &Value, tolerance: f64) -> bool {
        let all = |got: Vec<_>, expected: Vec<_>| {
            got.len() == expected.len() && got.into_iter().zip(expected).all(|(a, b)| is_near(a, b, tolerance))
        };
        match (got, expected) {
            (Value::Array(a), Value::Array(b)) => all(a.iter().collect(), b.iter().collect()),
            (Value::Object(a), Value::Object(b)) => {
                a.keys().eq(b.keys()) && all(a.values().collect(), b.values().collect())
            }
            _ if got.is_f64() && expected.is_f64() => {
                (got.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < tolerance
            }
            _ => got == expected,
        }
    }
    assert!(is_near(got, expected, tolerance), "{got}\nis not within {tolerance} of\n{expected}");
}

fn prompt(tokens: usize) -> String {
    (0..tokens).map(|at| format!("t{} ", 4 + at * at % 29)).collect()
}

/// Requests whose choices depend on tokens that the host learns a step late, all at once.
fn varied_replies(server: &Server, new_tokens: usize) -> Value {
    let base = json!({"max_new_tokens": new_tokens, "ignore_eos": true, "top_n_tokens": 2});
    let requests = [
        (14, json!({"decoder_input_details": true, "repetition_penalty": 1.7})),
        (15, json!({"seed": 5, "temperature": 1.3, "top_p": 0.9, "frequency_penalty": 0.8})),
        (3, json!({"seed": 6, "top_k": 9, "ignore_eos": false})),
        (12, json!({"no_repeat_ngram_size": 1, "forced_bos_token_id": 9})),
    ];
    at_once(&requests, |(tokens, more)| server.generate(&prompt(*tokens), with(&base, more.clone()))).into()
}

fn serves_on_one_shard_and_two_eager_and_by_graph(name: &str) {
    let tiny = Tiny::new(name);
    let on_cpu = varied_replies(&tiny.launch().start(), 8);
    for (shards, graphs) in [(1, true), (1, false), (2, true), (2, false)] {
        let trace = NamedTempFile::new().unwrap();
        let flags = format!("--num-shard {shards} --cuda-graphs {}", if graphs { "1,2,4" } else { "0" });
        let server = on_gpu(&tiny).flags(&flags).env("STANDIN_TRACE", trace.path()).start();
        let calls = || std::fs::read_to_string(trace.path()).unwrap();
        let at_start = calls().len();
        assert_recorded(&tiny, &server, if graphs && shards == 1 { usize::MAX } else { 4 });
        assert_near(&varied_replies(&server, 8), &on_cpu, FLOAT32);

        let calls = calls().split_off(at_start);
        for pid in server.shard_pids() {
            let made = |call: &str| calls.contains(&format!("{pid} {call}\n"));
            let seen = ["graph-launch", "collective", "capture", "allocate", "synchronize"].map(made);
            assert_eq!(seen, [graphs, shards > 1, false, false, false], "{flags}");
        }
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn llama_matches_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("llama");
}

#[test]
#[ignore = "needs the stand-ins"]
fn t5_with_beams_matches_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("t5-gated");
}

#[test]
#[ignore = "needs the stand-ins"]
fn recurrent_layers_match_transformers_and_the_cpu() {
    for name in ["qwen3-5", "lfm2", "granite-hybrid", "qwen4-moe"] {
        let tiny = Tiny::new(name);
        let on_cpu = varied_replies(&tiny.launch().start(), 6);
        // An indexer's scores take a quarter of the usual card.
        let roomy = on_gpu(&tiny).env("STANDIN_MEMORY", (2 * CARD_BYTES).to_string());
        let server = roomy.flags("--num-shard 2 --cuda-graphs 1,2,4").start();
        assert_recorded(&tiny, &server, 3);
        assert_near(&varied_replies(&server, 6), &on_cpu, FLOAT32);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn side_keys_match_transformers_and_the_cpu() {
    for name in ["t5gemma2", "longt5-global"] {
        let tiny = Tiny::new(name);
        let on_cpu = varied_replies(&tiny.launch().start(), 6);
        let server = on_gpu(&tiny).flags("--num-shard 2 --cuda-graphs 1,2,4").start();
        assert_recorded(&tiny, &server, 3);
        assert_near(&varied_replies(&server, 6), &on_cpu, FLOAT32);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_mixture_of_experts_matches_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("mixtral");
}

#[test]
#[ignore = "needs the stand-ins"]
fn experts_with_biases_match_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("gpt-oss");
}

#[test]
#[ignore = "needs the stand-ins"]
fn other_routers_and_shared_experts_match_transformers() {
    for name in ["qwen2-moe", "glm4-moe", "minimax-m2", "llama4"] {
        let tiny = Tiny::new(name);
        assert_recorded(&tiny, &on_gpu(&tiny).start(), 3);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn latent_attention_matches_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("deepseek-v3");
}

#[test]
#[ignore = "needs the stand-ins"]
fn shared_keys_and_heads_of_two_sizes_match_transformers_and_the_cpu() {
    serves_on_one_shard_and_two_eager_and_by_graph("gemma4");
}

/// Shards cut the matrices that narrow along their inputs, and so into other groups than the reference's. These get
/// weights that four bits hold exactly in any group. The other matrices are rounded, and alike on any number of shards.
fn quantized_alike_on_shards(name: &str) -> Tiny {
    let mut tiny = Tiny::new(name);
    let narrows = |name: &str| ["o_proj", "down_proj", ".o.", ".wo.", ".w2."].iter().any(|it| name.contains(it));
    for (_, (_, weights)) in tiny.tensors.iter_mut().filter(|(name, _)| narrows(name)) {
        weights.iter_mut().for_each(|it| *it = [-0.25, -0.25, -0.0625, 0.125, 0.5][((*it + 0.5) * 5.0) as usize]);
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny
}

#[test]
#[ignore = "needs the stand-ins"]
fn an_8_bit_kv_cache_matches_the_reference_by_graph_replay() {
    let ask = |server: &Server| {
        server
            .generate(&prompt(19), json!({"max_new_tokens": 5, "ignore_eos": true, "num_beams": 1, "top_n_tokens": 2}))
    };
    for (name, flags) in [("llama", "int8"), ("t5-gated", "fp8"), ("deepseek-v3", "fp8_e5m2"), ("qwen4-moe", "int8")] {
        let (tiny, trace) = (Tiny::new(name), NamedTempFile::new().unwrap());
        let flags = format!("--kv-cache-dtype {flags} --max-input-tokens 20");
        let expected = ask(&tiny.launch().flags(&flags).flags("--kernels reference").start());
        let roomy = on_gpu(&tiny).env("STANDIN_MEMORY", (2 * CARD_BYTES).to_string());
        let server = roomy.flags(&flags).env("STANDIN_TRACE", trace.path()).start();
        let calls = || std::fs::read_to_string(trace.path()).unwrap();
        let at_start = calls().len();
        // A number that differs in its last bit may round to another code.
        assert_near(&ask(&server), &expected, 10.0 * FLOAT32);
        let seen = ["store_codes", "graph-launch", "allocate"].map(|it| calls()[at_start..].contains(it));
        assert_eq!(seen, [true, true, false], "{name}");
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn quantized_models_match_the_reference_on_one_shard_and_two() {
    // A stream by itself is sure to be replayed.
    let alone = json!({"max_new_tokens": 5, "ignore_eos": true});
    let replies = |server: &Server| json!([varied_replies(server, 3), server.generate("t5", alone.clone())]);
    for name in ["llama", "t5-gated", "mixtral"] {
        let tiny = quantized_alike_on_shards(name);
        for bits in ["int8", "int4"] {
            let flags = format!("--quantize {bits} --dtype float32 --max-input-tokens 20");
            let expected = replies(&tiny.launch().flags(&flags).flags("--kernels reference").start());
            for shards in [1, 2] {
                let flags = format!("{flags} --num-shard {shards}");
                let (calls, server) = traced(on_gpu(&tiny).flags(&flags));
                assert_near(&replies(&server), &expected, FLOAT32);
                let calls = calls();
                let seen =
                    ["launch gather_quantized", "graph-launch", "allocate", "synchronize"].map(|it| calls.contains(it));
                assert_eq!(seen, [true, true, false, false], "{name} {flags}");
            }
        }
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn checkpoints_that_were_saved_quantized_match_their_dequantized_twins() {
    let alone = json!({"max_new_tokens": 5, "ignore_eos": true});
    let replies = |server: &Server| json!([varied_replies(server, 3), server.generate("t5", alone.clone())]);
    for (name, format, shards) in [("qwen3-moe", GPTQ, 2), ("deepseek-v3", FP8, 1), ("t5-gated", Format::Nf4, 1)] {
        let Quantized { tiny, twin, .. } = Quantized::new(name, format);
        let flags = format!("--dtype float32 --max-input-tokens 20 --num-shard {shards}");
        let (calls, server) = traced(on_gpu(&tiny).flags(&flags));
        assert_near(&replies(&server), &replies(&twin.launch().start()), FLOAT32);
        let calls = calls();
        let seen =
            ["launch matvec_quantized_f32", "graph-launch", "allocate", "synchronize"].map(|it| calls.contains(it));
        assert_eq!(seen, [true, true, false, false], "{name}");
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn many_rows_expand_quantized_weights_without_allocating() {
    let tiny = Tiny::new("llama");
    tiny.set("config.json", json!({"max_position_embeddings": 300}));
    let flags = "--quantize int4 --dtype float32 --max-batch-prefill-tokens 260 --max-input-tokens 260";
    let (calls, server) = traced(on_gpu(&tiny).flags(flags));
    let ask = |server: &Server| server.generate(&prompt(260), json!({"max_new_tokens": 2, "top_n_tokens": 3}));
    assert_near(&ask(&server), &ask(&tiny.launch().flags(flags).flags("--kernels reference").start()), FLOAT32);
    assert_eq!(["launch expand_f32", "allocate"].map(|call| calls().contains(call)), [true, false]);
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_warm_up_with_more_rows_than_one_lot_of_logits_leaves_a_small_step_nothing_to_allocate() {
    let (tiny, trace) = (Tiny::new("llama"), NamedTempFile::new().unwrap());
    let flags = "--dtype bfloat16 --max-batch-prefill-tokens 124";
    let server = on_gpu(&tiny).flags(flags).env("STANDIN_TRACE", trace.path()).start();
    let allocations = || std::fs::read_to_string(trace.path()).unwrap().matches("allocate").count();
    let at_start = allocations();
    server.json("/v1/completions", &json!({"prompt": prompt(140), "n": 4, "max_tokens": 4, "ignore_eos": true}));
    assert_eq!(allocations(), at_start);
}

#[test]
#[ignore = "needs the stand-ins"]
fn other_families_match_transformers() {
    let names = "llama-biased llama-dynamic mistral-mixed qwen2 qwen3-moe gemma2 gemma3 phi3-longrope gpt2 gptj gpt-neox \
                 t5 bart marian-separate pegasus";
    for name in names.split(' ') {
        let tiny = Tiny::new(name);
        assert_recorded(&tiny, &on_gpu(&tiny).start(), 4);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn gates_scales_and_grouped_norms_match_transformers() {
    for (name, shards) in [("gemma4-moe", 1), ("ministral3", 1), ("olmo2", 2), ("opt-projected", 1), ("bloom", 2)] {
        let tiny = Tiny::new(name);
        assert_recorded(&tiny, &on_gpu(&tiny).flags(&format!("--num-shard {shards}")).start(), 4);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_pad_token_that_m2m_100_samples_takes_its_own_position() {
    let tiny = Tiny::new("m2m-100");
    let [on_cpu, server] = [tiny.launch().start(), on_gpu(&tiny).start()];
    assert_recorded(&tiny, &server, 4);
    let body = json!({"prompt": "t5 t9", "max_tokens": 5, "temperature": 0, "logprobs": 3, "logit_bias": {"7": 30}});
    let logprobs = |server: &Server| server.json("/v1/completions", &body)["choices"][0]["logprobs"].clone();
    assert_eq!(logprobs(&on_cpu)["tokens"][0], "t7");
    assert_near(&logprobs(&server), &logprobs(&on_cpu), FLOAT32);
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_next_step_is_in_flight_before_an_end_token_is_known() {
    let (tiny, trace) = (Tiny::new("llama"), NamedTempFile::new().unwrap());
    let server = on_gpu(&tiny).env("STANDIN_TRACE", trace.path()).start();
    let samplings = || std::fs::read_to_string(trace.path()).unwrap().matches("launch sample").count();
    let at_start = samplings();
    let reply = server.json("/v1/completions", &json!({"prompt": "t5", "max_tokens": 9, "logit_bias": {"2": 100}}));
    assert_eq!(reply["usage"]["completion_tokens"], 1);
    eventually("a second step has sampled", || samplings() == at_start + 2);
}

#[test]
#[ignore = "needs the stand-ins"]
fn choices_fork_and_go_on_from_their_own_tokens() {
    let tiny = Tiny::new("llama");
    let body = json!({"prompt": prompt(13), "n": 3, "seed": 4, "max_tokens": 8, "logprobs": 0, "presence_penalty": 1});
    let choices = |launch: Launch| launch.start().json("/v1/completions", &body)["choices"].clone();
    assert_near(&choices(on_gpu(&tiny)), &choices(tiny.launch()), FLOAT32);
}

#[test]
#[ignore = "needs the stand-ins"]
fn masks_reach_every_shard_while_the_next_step_is_in_flight() {
    let tiny = Tiny::new("llama");
    let ask = |server: Server| -> Value {
        let grammar = json!({"type": "regex", "value": "( t[4-6] t[7-9]){3}"});
        let ways = [json!({"grammar": grammar}), json!({"grammar": grammar, "seed": 3, "top_k": 2}), json!({})];
        at_once(&ways, |way| server.generate(&prompt(9), with(way, json!({"max_new_tokens": 9})))).into()
    };
    let replies = ask(on_gpu(&tiny).flags("--num-shard 2").start());
    assert_eq!(replies[1]["details"]["generated_tokens"], 7);
    assert_near(&replies, &ask(tiny.launch().start()), FLOAT32);
}

#[test]
#[ignore = "needs the stand-ins"]
fn a_long_prompt_is_scored_in_one_step() {
    let tiny = Tiny::new("llama");
    let server = on_gpu(&tiny).flags("--max-batch-prefill-tokens 150").start();
    // It has more rows of logits than are held at once, so the token that it goes on from is in the second lot.
    let ask =
        |server: &Server| server.generate(&prompt(140), json!({"max_new_tokens": 3, "decoder_input_details": true}));
    assert_near(&ask(&server), &ask(&tiny.launch().start()), FLOAT32);
}

#[test]
#[ignore = "needs the stand-ins"]
fn preemption_and_clients_that_leave_change_no_other_reply() {
    let tiny = Tiny::new("llama");
    let server = on_gpu(&tiny).flags("--num-shard 2 --max-input-tokens 30 --max-batch-total-tokens 96").start();
    let replies = std::thread::scope(|scope| {
        let replies = scope.spawn(|| varied_replies(&server, 24));
        let endless = json!({"inputs": "t5", "parameters": {"max_new_tokens": 90, "ignore_eos": true}});
        (1..3).for_each(|tokens| assert_eq!(server.events("/generate_stream", &endless).take(tokens).count(), tokens));
        replies.join().unwrap()
    });
    assert_near(&replies, &varied_replies(&tiny.launch().start(), 24), FLOAT32);
    assert!(server.metric("penstock_preemptions") > 0.0, "the pool was too roomy to test preemption");
    eventually("the pool is empty", || server.metric("penstock_kv_blocks_in_use") == 0.0);
}

#[test]
#[ignore = "needs the stand-ins"]
fn sixteen_bits_are_near_the_cpu() {
    for (name, shards) in [("llama", 2), ("t5-gated", 1), ("mixtral", 1)] {
        // A GPU rounds the activations, and bfloat16 has three bits fewer.
        for (dtype, tolerance) in [("bfloat16", 8.0 * 0.015), ("float16", 0.015)] {
            let (tiny, flags) = (Tiny::new(name), format!("--dtype {dtype} --num-shard {shards}"));
            // Rounding could tip a choice, so a bias makes it. The other tokens' logprobs still show the logits.
            let body = json!({
                "prompt": prompt(20), "max_tokens": 4, "temperature": 0, "logprobs": 8, "logit_bias": {"11": 30},
            });
            let [on_cpu, got] = [tiny.launch(), on_gpu(&tiny)].map(|launch| {
                let reply = launch.flags(&flags).start().json("/v1/completions", &body);
                list(&reply["choices"][0]["logprobs"]["top_logprobs"]).to_vec()
            });
            assert_eq!([on_cpu.len(), got.len()], [4, 4]);
            for (on_cpu, got) in on_cpu.iter().zip(&got) {
                let (runner_up, logprob) = on_cpu.as_object().unwrap().iter().nth(1).unwrap();
                assert!(logprob.as_f64().unwrap() < -1.0, "{on_cpu}");
                assert_near(&got[runner_up], logprob, tolerance);
            }
        }
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn batch_invariant_replies_are_the_same_in_any_batch() {
    for (name, flags) in [("llama", "--num-shard 3"), ("t5-gated", "--dtype bfloat16")] {
        let (tiny, mut requests) = (Tiny::new(name), requests(&[&prompt(11), &prompt(30)], &ways()));
        requests.iter_mut().for_each(|(_, parameters)| parameters["max_new_tokens"] = 18.into());
        let launch = || on_gpu(&tiny).env("STANDIN_CARDS", "3").flags("--batch-invariant --max-input-tokens 30");
        assert_invariant(|| launch().flags(flags), 144, &requests);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_sanitizers_find_nothing_in_a_server() {
    for (name, shards) in [("t5-gated", 1), ("mixtral", 2)] {
        let tiny = Tiny::new(name);
        let flags = format!("--num-shard {shards} --max-concurrent-requests 2 --max-input-tokens 21");
        assert_recorded(&tiny, &small(tiny.launch(), "address").flags(&flags).start(), 3);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_pool_takes_the_memory_that_the_fraction_leaves() {
    let tiny = Tiny::new("llama");
    let tokens = |flags: &str| {
        let server = on_gpu(&tiny).env("STANDIN_MEMORY", (256 << 20).to_string()).flags(flags).start();
        info(&server)["max_batch_total_tokens"].as_f64().unwrap()
    };
    let [low, middle, high, nearly_all, all] =
        [0.2, 0.4, 0.6, 0.95, 1.0].map(|fraction| tokens(&format!("--cuda-memory-fraction {fraction}")));
    assert!(low < middle && ((high - middle) - (middle - low)).abs() <= 16.0, "{low} {middle} {high}");
    assert!(high < all && nearly_all == all, "no reserve is left: {high} {nearly_all} {all}");
    assert_eq!(tokens("--max-batch-total-tokens 320"), 320.0);
}

#[test]
#[ignore = "needs the stand-ins"]
fn auto_takes_the_cards_that_can_serve_and_says_why_others_cannot() {
    let tiny = Tiny::new("llama");
    let auto = || on_gpu(&tiny).env("DEVICE", "auto");
    let server = auto().env("STANDIN_CARDS", "3").flags("--sharded true").start();
    assert_eq!((&info(&server)["model_device_type"], server.shard_pids().len()), (&json!("cuda"), 3));
    assert_mentions(&server.start_log, &["GPU 2: ", "cuda kernels"]);
    let reply = server.post("/generate", &json!({"inputs": "t5", "parameters": {"max_new_tokens": 1}}));
    let hardware = reply.headers()["x-compute-type"].to_str().unwrap();
    assert!(hardware.starts_with("3-") && !hardware.contains(' '), "{hardware}");

    for (launch, words) in [
        (auto().env("STANDIN_CARDS", "0").env("CUDA_VISIBLE_DEVICES", ""), ["INFO serving on the CPU"]),
        (auto().flags("--kernels portable"), ["serving on the CPU: --kernels portable"]),
    ] {
        let server = launch.start();
        assert_eq!(info(&server)["model_device_type"], "cpu");
        assert_mentions(&server.start_log, &words);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn auto_does_not_take_the_cpu_beside_a_card_that_cannot_serve() {
    let tiny = Tiny::new("llama");
    for (variable, value, cause) in [
        ("STANDIN_CAPABILITY", "75", "7.5"),
        ("STANDIN_DRIVER", "12020", "-cuda12"),
        ("STANDIN_START_STATUS", "803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("NUM_SHARD", "3", "there are 2"),
    ] {
        let log = on_gpu(&tiny).env("DEVICE", "auto").env(variable, value).refusal();
        assert_mentions(&log, &["the GPU cannot be used", cause, "--device cpu"]);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn an_integrated_gpu_serves_although_the_page_cache_has_all_its_free_memory() {
    let tiny = Tiny::new("llama");
    let server = on_gpu(&tiny).env("STANDIN_INTEGRATED", "1").flags("--max-batch-total-tokens 640").start();
    assert_recorded(&tiny, &server, 3);
}

#[test]
#[ignore = "needs the stand-ins"]
fn what_cannot_be_served_is_refused_with_its_numbers_and_flags() {
    let tiny = Tiny::new("llama");
    let gpu = || on_gpu(&tiny);
    for (launch, words) in [
        (gpu().env("STANDIN_CAPABILITY", "75"), &["--device cuda", "7.5", "8.0"][..]),
        (gpu().env("STANDIN_DRIVER", "11080"), &["--device cuda", "driver", "11.8"]),
        (gpu().flags("--num-shard 3"), &["--num-shard", "3", "2"]),
        (gpu().flags("--cuda-memory-fraction 0"), &["--cuda-memory-fraction", "above 0"]),
        (gpu().flags("--cuda-memory-fraction 1.5"), &["1.5", "at most 1"]),
        (gpu().flags("--cuda-memory-fraction most"), &["most", "a number"]),
        (gpu().flags("--max-batch-total-tokens 9000000"), &["9000000 tokens takes", "is free", "--max-batch-total"]),
        (gpu().flags("--max-batch-prefill-tokens 200000"), &["cannot reserve", "free", "--max-batch-prefill-tokens"]),
    ] {
        assert_mentions(&launch.refusal(), words);
    }

    // A third of the weights would fit, but the last of three shards has half the heads.
    let weight_bytes: usize = tiny.tensors.values().map(|(_, values)| size_of_val(&values[..])).sum();
    let fraction = (weight_bytes / 3 + 2000) as f64 / CARD_BYTES as f64;
    let log = gpu()
        .env("STANDIN_CARDS", "3")
        .flags(&format!("--num-shard 3 --max-input-tokens 9 --cuda-memory-fraction {fraction}"))
        .refusal();
    assert_mentions(&log, &["the weights take", "of a GPU", "is free", "--cuda-memory-fraction"]);

    // Only the warm shards know that this is too much.
    let most = info(&gpu().start())["max_batch_total_tokens"].as_u64().unwrap();
    let log = gpu().flags(&format!("--max-batch-total-tokens {}", most + 1)).refusal();
    assert_mentions(&log, &["GPU 0: ", "tokens takes", "is free", "--max-batch-total-tokens"]);
}

#[test]
#[ignore = "needs the stand-ins"]
fn weights_too_large_for_the_cards_are_refused_before_their_download() {
    let (tiny, hub) = (Tiny::new("llama"), MockHub::start());
    hub.push("team/model", "main", tiny.folder());
    let log = small(hub.launch("team/model"), "plain").env("STANDIN_MEMORY", "40000").refusal();
    assert_mentions(&log, &["the weights take", "35.16 KiB is free", "--num-shard", "--dtype"]);
    assert!(hub.weight_downloads().is_empty());
}

#[test]
fn without_a_gpu_auto_says_why_it_takes_the_cpu_and_cuda_is_refused_before_any_download() {
    let (tiny, hub) = (Tiny::new("llama"), MockHub::start());
    let hidden = |launch: Launch, device: &str| launch.env("CUDA_VISIBLE_DEVICES", "").env("DEVICE", device);
    let server = hidden(tiny.launch(), "auto").flags("--cuda-memory-fraction 7 --batch-invariant").start();
    assert_mentions(&server.start_log, &["serving on the CPU: "]);
    assert_eq!(info(&server)["model_device_type"], "cpu");

    assert_mentions(
        &hidden(hub.launch("team/model"), "cuda").refusal(),
        &["--device cuda cannot serve", "--device cpu"],
    );
    assert!(hub.state().seen.is_empty());
    assert_mentions(&hidden(tiny.launch(), "cuda").flags("--kernels avx2").refusal(), &["--kernels", "--device cpu"]);
}
