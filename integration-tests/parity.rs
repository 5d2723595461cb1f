//! The same tokens and logprobs as transformers in float32.

use serde_json::{Value, json};

use crate::support::{Launch, Server, Tiny, at_once, column, list, recorded, with};

const FLOAT32: f64 = 2e-3;

/// Sends all the cases at once, so that they also share their batches.
pub fn check(server: &Server, cases: &[Value], tolerance: f64) {
    at_once(cases, |case| {
        let parameters = with(&case["parameters"], json!({"top_n_tokens": 20}));
        let reply = server.generate(case["inputs"].as_str().unwrap(), parameters);
        let (got, ids) = match case.get("top") {
            Some(top) => (&reply["details"]["top_tokens"][0], top),
            None => (&reply["details"]["tokens"], &case["tokens"]),
        };
        assert_eq!(column(list(got), "/id"), list(ids), "{}", case["parameters"]);
        for (got, expected) in
            column(list(got), "/logprob").iter().zip(case["logprobs"].as_array().into_iter().flatten())
        {
            assert!(
                (got.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < tolerance,
                "{got} is not {expected} in {case}"
            );
        }
        assert!(
            case.get("text").is_none_or(|text| *text == reply["generated_text"]),
            "{} in {case}",
            reply["generated_text"]
        );
    });
}

fn real(name: &str, flags: &str, tolerance: f64) {
    let recording = recorded(name);
    check(
        &Launch::new(recording["model"].as_str().unwrap()).flags(flags).start(),
        list(&recording["cases"]),
        tolerance,
    );
}

#[test]
fn smollm2_as_saved_in_bfloat16() {
    real("smollm2", "", 0.05);
}

#[test]
fn smollm2_in_float32() {
    real("smollm2", "--dtype float32", FLOAT32);
}

#[test]
fn distilgpt2() {
    real("distilgpt2", "", FLOAT32);
}

#[test]
fn t5_small() {
    real("t5-small", "", FLOAT32);
}

#[test]
fn flan_t5_small() {
    real("flan-t5-small", "", FLOAT32);
}

#[test]
fn flan_t5_small_with_float16_weights_does_not_overflow() {
    real("flan-t5-small", "--dtype float16", 0.05);
}

fn tiny(name: &str) {
    let tiny = Tiny::new(name);
    for flags in ["", "--kernels portable", "--kernels reference", "--num-shard 2"] {
        let server = tiny.launch().flags(flags).flags("--max-batch-prefill-tokens 64").start();
        check(&server, list(&tiny.recording["cases"]), FLOAT32);
    }
}

fn recording_of(test: &str) -> String {
    test.trim_start_matches("tiny_").replace('_', "-")
}

macro_rules! tiny_models {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                tiny(&recording_of(stringify!($name)));
            }
        )*

        /// The name of every tiny model that generates.
        pub fn tiny_models() -> impl Iterator<Item = String> {
            [$(stringify!($name)),*].into_iter().map(recording_of)
        }
    };
}

tiny_models! {
    tiny_llama tiny_llama_biased tiny_llama_linear tiny_llama_dynamic tiny_llama_3 tiny_llama_yarn tiny_llama_longrope
    tiny_mistral tiny_mistral_mixed tiny_mistral_unwindowed tiny_mixtral
    tiny_qwen2_moe tiny_glm4_moe tiny_minimax_m2 tiny_gpt_oss tiny_llama4 tiny_llama4_wrapped
    tiny_granite_moe tiny_granite_moe_shared tiny_olmoe tiny_qwen3_vl_moe
    tiny_deepseek_v2 tiny_deepseek_v3 tiny_glm4_moe_lite
    tiny_qwen2 tiny_qwen3 tiny_qwen3_moe tiny_gemma2 tiny_gemma3
    tiny_gemma tiny_ministral3 tiny_granite tiny_smollm3 tiny_olmo2 tiny_olmo3 tiny_glm4 tiny_cohere2
    tiny_qwen2_5_vl tiny_qwen3_vl tiny_mistral3 tiny_idefics3
    tiny_gemma4 tiny_gemma4_unshared tiny_gemma4_moe tiny_gemma4_unified
    tiny_phi tiny_starcoder2 tiny_gpt_bigcode tiny_gpt_bigcode_mha tiny_falcon tiny_falcon_grouped tiny_falcon_alibi
    tiny_opt tiny_opt_projected tiny_bloom tiny_bloom_normed
    tiny_phi3 tiny_phi3_longrope tiny_gpt2 tiny_gptj tiny_gpt_neox tiny_gpt_neox_serial
    tiny_qwen3_5 tiny_qwen3_5_moe tiny_qwen3_next tiny_lfm2 tiny_lfm2_moe tiny_lfm3
    tiny_nemotron_h tiny_nemotron_h_moe tiny_granite_hybrid tiny_granite_mamba
    tiny_qwen4 tiny_qwen4_moe tiny_qwen4_exp
    tiny_t5 tiny_t5_gated tiny_mt5 tiny_bart tiny_mbart tiny_marian tiny_marian_separate tiny_pegasus tiny_m2m_100
    tiny_umt5 tiny_longt5_local tiny_longt5_global tiny_t5gemma tiny_t5gemma2 tiny_led
}

#[test]
fn an_encoder_decoder_takes_what_a_request_leaves_out_from_its_generation_config() {
    let tiny = Tiny::new("t5-gated");
    let is_elaborate =
        |case: &&Value| case["parameters"]["num_beams"] == 3 && case["parameters"]["forced_bos_token_id"] == 9;
    let case = list(&tiny.recording["cases"]).iter().find(is_elaborate).unwrap();
    tiny.set("generation_config.json", case["parameters"].clone());
    check(&tiny.launch().start(), &[with(case, json!({"parameters": {}}))], FLOAT32);
}
