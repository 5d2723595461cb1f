//! The server on a quantized checkpoint, beside the same on its dequantized twin.

use serde_json::{Value, json};

use super::weights::gpt_oss;
use super::writer::{AWQ, FP8, Format, GPTQ, PACKED, Quantized};
use crate::batching::{assert_invariant, requests, ways};
use crate::quantized::{first_logprobs, mean_distance};
use crate::speculation::{assert_some_hit_and_some_missed, assert_unchanged};
use crate::support::{Launch, MockHub, assert_mentions, list};

#[test]
fn logprobs_are_the_dequantized_models_in_float32_and_near_them_by_default() {
    let cases = [
        ("llama", GPTQ),
        ("gpt2", AWQ),
        ("qwen3-moe", PACKED),
        ("deepseek-v3", FP8),
        ("llama4", Format::ModelOptNvfp4),
        ("t5-gated", Format::Nf4),
        ("bart", Format::BitsandbytesInt8),
    ];
    for (name, quantized) in
        cases.map(|it| (it.0, Quantized::new(it.0, it.1))).into_iter().chain([("gpt-oss", gpt_oss())])
    {
        let exact = first_logprobs(&quantized.twin, "").concat();
        for (flags, most) in [("--dtype float32", 1e-4), ("--dtype float32 --num-shard 2", 1e-4), ("", 0.15)] {
            let error = mean_distance(&first_logprobs(&quantized.tiny, flags).concat(), &exact);
            assert!(error < most, "{name} with {flags:?} is off by {error}");
        }
    }
}

#[test]
fn a_reply_is_the_same_in_any_batch() {
    for (name, format) in [("qwen3-moe", GPTQ), ("llama", FP8)] {
        let Quantized { tiny, .. } = Quantized::new(name, format);
        assert_invariant(|| tiny.launch(), 256, &requests(&["t5 t6 t7 t8 t9", "t11 t4", "t20"], &ways()));
    }
}

#[test]
fn drafts_change_no_reply() {
    let Quantized { tiny, .. } = Quantized::new("llama", GPTQ);
    assert_some_hit_and_some_missed(&assert_unchanged(tiny.launch(), tiny.launch(), 160, "gptq"), "ngrams", "gptq");
}

#[test]
fn inspect_the_log_and_info_tell_the_saved_format_and_its_size() {
    let Quantized { tiny, tensors, .. } = gpt_oss();
    let report: Value = serde_json::from_str(&Launch::inspect(tiny.folder()).flags("--json").output().1).unwrap();
    assert_eq!([&report["dtype"], &report["quantization"]], ["mxfp4", "mxfp4"]);
    let saved: usize = tensors.values().map(|(.., bytes)| bytes.len()).sum();
    for dtype in ["mxfp4", "mxfp4 with float32"] {
        let memory = list(&report["memory"]).iter().find(|memory| memory["dtype"] == dtype).unwrap();
        assert_eq!(memory["weight_bytes"], saved, "{dtype}");
    }
    let server = tiny.launch().start();
    assert!(server.start_log.contains("of mxfp4 weights"), "{}", server.start_log);
    assert_eq!(server.get("/info").json::<Value>().unwrap()["model_dtype"], "mxfp4");
}

#[test]
fn a_hub_model_is_checked_by_its_headers_and_comes_with_its_side_file() {
    let (hub, nf4, gptq) = (MockHub::start(), Quantized::new("llama", Format::Nf4), Quantized::new("llama", GPTQ));
    gptq.tiny.set("config.json", json!({"quantization_config": null}));
    gptq.tiny.set("quantize_config.json", GPTQ.config());
    for (id, Quantized { tiny, .. }) in [("team/nf4", &nf4), ("team/gptq", &gptq)] {
        hub.push(id, "main", tiny.folder());
        let reply = |launch: Launch| launch.start().generate("t5 t6 t7", json!({"max_new_tokens": 4}));
        assert_eq!(reply(hub.launch(id)), reply(tiny.launch()));
    }
    nf4.tiny.set("config.json", json!({"intermediate_size": 90}));
    hub.push("team/other", "main", nf4.tiny.folder());
    assert_mentions(&hub.launch("team/other").refusal(), &["gate_proj.weight", "config.json implies"]);
}
