//! Starting: flags, variables and the port.

use serde_json::{Value, json};

use crate::support::{Launch, Tiny, assert_mentions};

#[test]
fn the_command_that_fails_in_tgi_for_want_of_a_head_serves() {
    let flags = "--num-shard 1 --max-input-length 128 --max-total-tokens 512 --max-batch-prefill-tokens 2048 \
                 --max-batch-total-tokens 2048 --max-concurrent-requests 1 --max-stop-sequences 20 --trust-remote-code";
    let server = Launch::new("t5-small").flags(flags).env("HOSTNAME", "7499e2c9d3b5").start();
    assert_mentions(&server.start_log, &["lm_head.weight ← shared.weight", "listening on http://127.0.0.1:"]);
    let reply = server.json("/generate", &json!({"inputs": "translate English to German: The house is wonderful."}));
    assert_eq!(reply, json!({"generated_text": "Das Haus ist wunderbar."}));
    let info: Value = server.get("/info").json().unwrap();
    assert_eq!([&info["max_input_tokens"], &info["max_total_tokens"], &info["max_stop_sequences"]], [128, 512, 20]);
}

#[test]
fn variables_set_flags_and_a_flag_wins() {
    let tiny = Tiny::new("llama");
    let launch =
        tiny.launch().env("MAX_TOTAL_TOKENS", "100").env("MAX_INPUT_TOKENS", "50").env("TRUST_REMOTE_CODE", "true");
    let server = launch
        .env("JSON_OUTPUT", "true")
        .env("DTYPE", "auto")
        .env("COMPUTE_TYPE", "4-abacus")
        .env("DISABLE_GRAMMAR_SUPPORT", "true")
        .flags("--dtype float32")
        .flags("--max-input-tokens 60 --cuda-graphs 0 --usage-stats off -e")
        .start();
    let info: Value = server.get("/info").json().unwrap();
    assert_eq!([&info["max_input_tokens"], &info["max_total_tokens"]], [60, 100]);
    assert_eq!(server.post("/generate", &json!({"inputs": "t5"})).headers()["x-compute-type"], "4-abacus");
    let refused = server.post("/generate", &json!({"inputs": "t5", "parameters": {"grammar": {"type": "json"}}}));
    assert_eq!(refused.status(), 422);
    assert_mentions(&refused.text().unwrap(), &["`grammar`", "--disable-grammar-support"]);
    assert!(server.start_log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", server.start_log);
}

#[test]
fn flags_that_cannot_be_honoured_are_refused_by_name() {
    let tiny = Tiny::new("llama");
    for (flags, words) in [
        ("--quantize awq", ["--quantize", "Leave out"]),
        ("--rope-factor 2", ["--rope-factor", "--hf-overrides"]),
        ("--cors-allow-origin app.example", ["--cors-allow-origin", "scheme"]),
        ("--cors-allow-origin https://app.example/chat", ["--cors-allow-origin", "no path"]),
        ("--allow-host https://llm.example", ["--allow-host", "no scheme"]),
        ("--kernels sse1", ["sse1", "portable"]),
        ("--max-total-tokens 9999", ["--max-total-tokens needs 9999", "256"]),
        ("--dtype int3", ["int3", "bfloat16"]),
    ] {
        assert_mentions(&tiny.launch().flags(flags).refusal(), &words);
    }
}

#[test]
fn it_listens_on_loopback_unless_it_is_told_otherwise() {
    let tiny = Tiny::new("llama");
    let dockerfile = include_str!("../Dockerfile");
    let in_image = dockerfile.lines().find_map(|line| line.strip_prefix("ENV DEFAULT_ADDRESS=")).unwrap();
    let image = || tiny.launch().env("DEFAULT_ADDRESS", in_image);
    let serve = || Launch::bare().flags("serve").env("HF_MODEL_ID", tiny.folder());
    for (launch, variable, address) in [
        (tiny.launch(), "", "127.0.0.1"),
        (tiny.launch(), "0.0.0.0", "0.0.0.0"),
        (tiny.launch().flags("--hostname localhost"), "0.0.0.0", "127.0.0.1"),
        (image(), "7499e2c9d3b5", "0.0.0.0"),
        (image(), "127.0.0.1", "127.0.0.1"),
        (image(), "localhost", "127.0.0.1"),
        (serve().env("SAGEMAKER_BIND_TO_PORT", "0"), "ip-10-0-0-7.ec2.internal", "0.0.0.0"),
        (serve().flags("--port 0"), "laptop", "127.0.0.1"),
    ] {
        let log = launch.env("HOSTNAME", variable).start().start_log.clone();
        assert_mentions(&log, &[&format!("listening on http://{address}:")]);
        assert_eq!(log.contains("no --api-key"), address == "0.0.0.0", "{log}");
    }
    // The resolver refuses an empty label without asking a name server.
    assert_mentions(&tiny.launch().flags("--hostname no..name").refusal(), &["--hostname", "no..name", "0.0.0.0"]);
}

#[test]
fn a_port_in_use_is_named() {
    let (taken, tiny) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Tiny::new("llama"));
    let port = taken.local_addr().unwrap().port().to_string();
    assert_mentions(&tiny.launch().env("PORT", &port).refusal(), &[&port, "--port"]);
}

#[test]
fn help_comes_in_groups_and_completions_know_the_flags() {
    let printed = |flags: &str| Launch::bare().flags(flags).output().1;
    assert_mentions(&printed("--help"), &["\nModel:\n", "\nServer:\n", "\nWhen a shard fails:\n", "--step-timeout"]);
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&printed(&format!("completions {shell}")), &["model-id", "inspect"]);
    }
}
