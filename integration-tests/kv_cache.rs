//! `--kv-cache-dtype`: nearly twice the tokens, near the same logprobs, and the same reply in any batch.

use serde_json::{Value, json};

use crate::batching::{assert_invariant, requests, ways};
use crate::support::{Launch, SMOLLM2, Tiny, assert_mentions, column, list};

fn words(count: usize) -> String {
    (0..count).map(|at| format!("t{} ", 4 + at * at % 23)).collect()
}

/// The logprobs of a prompt's tokens, and those of the first few that follow, by rank.
fn logprobs(launch: Launch, inputs: &str) -> Vec<f64> {
    let parameters = json!({"max_new_tokens": 1, "num_beams": 1, "top_n_tokens": 5, "decoder_input_details": true});
    let details = &launch.start().generate(inputs, parameters)["details"];
    let tokens = list(&details["prefill"]).iter().chain(list(&details["top_tokens"][0]));
    column(tokens, "/logprob").iter().filter_map(Value::as_f64).collect()
}

fn error(got: &[f64], exact: &[f64]) -> f64 {
    assert!(got.len() == exact.len() && !got.is_empty());
    got.iter().zip(exact).map(|(got, exact)| (got - exact).abs()).sum::<f64>() / got.len() as f64
}

#[test]
fn a_real_model_loses_least_with_int8() {
    let text = "The lighthouse keeper climbed the stairs every evening, trimmed the wick and wrote the weather in his book. \
        In forty years no ship had struck the reef, and he believed that this was because he had never once been late.";
    let of = |dtype: &str| logprobs(Launch::new(SMOLLM2).env("KV_CACHE_DTYPE", dtype), text);
    let exact = of("auto");
    let [int8, e4m3, e5m2] = ["int8", "fp8_e4m3fn", "fp8_e5m2"].map(|dtype| error(&of(dtype), &exact));
    assert!(0.0 < int8 && int8 < 0.03 && int8 < e4m3 && e4m3 < e5m2 && e5m2 < 0.3, "{int8}, {e4m3} and {e5m2}");
}

#[test]
fn every_kind_of_attention_stays_near_itself_on_shards() {
    let names = "gemma2 gpt-oss llama4 deepseek-v3 gemma4 bloom qwen3-5 qwen4 t5-gated longt5-global t5gemma2";
    for (name, mut tiny) in names.split(' ').map(|name| (name, Tiny::new(name))) {
        if name == "gemma4" {
            // It does not scale its scores, so with these weights the least error would turn its attention elsewhere.
            let norms = tiny.tensors.iter_mut().filter(|(name, _)| name.contains("q_norm"));
            norms.flat_map(|(_, (_, values))| values).for_each(|value| *value *= 0.2);
            tiny.save("model.safetensors", &tiny.tensors);
        }
        let of = |flags: &str| logprobs(tiny.launch().flags(flags), &words(40));
        let error = error(&of("--kv-cache-dtype int8 --num-shard 2"), &of(""));
        // These models' weights are far larger than trained ones, and so are their errors.
        assert!(error > 2e-5 && error < 0.1, "{name} is off by {error}");
    }
}

#[test]
fn a_reply_is_the_same_in_any_batch_with_beams_and_from_the_prefix_cache() {
    for (name, dtype) in [("llama", "int8"), ("t5-gated", "int8"), ("deepseek-v3", "fp8")] {
        let (tiny, inputs) = (Tiny::new(name), [words(30), words(45)]);
        let launch = || tiny.launch().flags(&format!("--kv-cache-dtype {dtype}"));
        assert_invariant(launch, 256, &requests(&inputs.each_ref().map(String::as_str), &ways()));
    }
}

#[test]
fn drafts_change_no_reply() {
    let (tiny, parameters) =
        (Tiny::new("llama"), json!({"max_new_tokens": 100, "ignore_eos": true, "top_n_tokens": 2}));
    let [without, with] = ["0", "4"].map(|drafts| {
        let server = tiny.launch().flags(&format!("--kv-cache-dtype int8 --speculate {drafts}")).start();
        let reply = server.generate(&words(60), parameters.clone());
        assert!(drafts == "0" || server.metric("penstock_drafted_tokens{from=\"ngrams\"}") > 0.0);
        reply
    });
    assert_eq!(with, without);
}

#[test]
fn nearly_twice_the_tokens_fit() {
    let bytes = ["auto", "int8", "fp8"].map(|dtype| {
        let (_, report) = Launch::inspect(SMOLLM2).flags(&format!("--json --kv-cache-dtype {dtype}")).output();
        serde_json::from_str::<Value>(&report).unwrap()["memory"][1]["cache_bytes_per_token"].clone()
    });
    // It has 30 layers of 3 KV heads of 64.
    assert_eq!(bytes, [90 * 2 * 64 * 2, 90 * 2 * (64 + 2), 90 * 2 * (64 + 2)]);
}

#[test]
fn another_type_is_refused_by_name_with_what_to_give() {
    let tiny = Tiny::new("llama");
    for (dtype, remedy) in [("q8_0", "int8"), ("q4_0", "fp8_e4m3"), ("fp8_inc", "int8"), ("bfloat16", "auto")] {
        let refusal = tiny.launch().flags(&format!("--kv-cache-dtype {dtype}")).refusal();
        assert_mentions(&refusal, &["--kv-cache-dtype", dtype, remedy]);
    }
}
