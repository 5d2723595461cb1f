//! Each kind of adapter answers as PEFT does, or as it does merged, or is refused by name.

use serde_json::{Value, json};

use super::{PROMPT, WEIGHTS, beside, cases_of, scaled, tokens};
use crate::batching::{assert_invariant, requests, ways};
use crate::cuda::assert_near;
use crate::parity::check;
use crate::prequantized::writer::{FP8, Format, GPTQ, Quantized};
use crate::support::{Tiny, assert_mentions, at_once, eventually, list, with};

const FLOAT32: f64 = 2e-3;

/// The adapter's and the base's recorded cases share their steps.
fn answers_as_peft(name: &str, flags: &str) {
    let (adapter, base) = Tiny::adapter(&format!("lora-{name}"));
    let server = beside(base.launch(), &[("tuned", &adapter)]).flags(flags).start();
    check(&server, &[cases_of(&adapter, Some("tuned")), cases_of(&base, None)].concat(), FLOAT32);
}

#[test]
fn every_family_answers_as_peft_does_beside_its_base() {
    let decoders = ["llama", "gpt2", "phi3", "experts", "latent", "gpt-oss", "llama4", "wrapped", "gemma4"];
    let others = ["delta-net", "mamba", "streams", "t5", "t5gemma2", "longt5", "led"];
    decoders.into_iter().chain(others).for_each(|name| answers_as_peft(name, "--threads 1"));
}

#[test]
fn so_do_embeddings_biases_and_trained_rows() {
    let rows = ["rows-alone", "token-rows", "token-rows-t5", "token-rows-untied", "token-rows-marian"];
    ["embeddings", "bias", "parameter"].into_iter().chain(rows).for_each(|name| answers_as_peft(name, "--threads 1"));
}

#[test]
fn so_do_shards_and_the_reference_kernels() {
    for name in ["llama", "gpt2", "embeddings", "bias", "token-rows", "experts", "latent", "t5"] {
        answers_as_peft(name, "--num-shard 2");
    }
    ["bias", "experts"].into_iter().for_each(|name| answers_as_peft(name, "--kernels reference"));
}

#[test]
fn what_no_row_can_have_by_itself_is_refused_by_name() {
    for name in ["new-tokens", "bart", "neox", "token-rows-apart"] {
        let (adapter, base) = Tiny::adapter(&format!("lora-{name}"));
        let refusal = beside(base.launch(), &[("tuned", &adapter)]).refusal();
        assert_mentions(&refusal, &["`tuned`", "an embedding of", "--model-id"]);
    }
    let (mut adapter, base) = Tiny::adapter("lora-llama");
    let (other, plain) = (Tiny::new("gpt2"), adapter.tensors.clone());
    assert_mentions(&beside(other.launch(), &[("tuned", &adapter)]).refusal(), &["no weight of the base model"]);
    assert_mentions(&beside(adapter.launch(), &[("tuned", &adapter)]).refusal(), &["is itself an adapter"]);
    assert_mentions(&beside(base.launch(), &[("tuned", &other)]).refusal(), &["has no adapter_config.json"]);

    // An untrained copy changes nothing, and a trained norm cannot be had by one row.
    let (norm, before) = ("model.norm.weight", tokens(&beside(base.launch(), &[("a", &adapter)]).start(), Some("a")));
    for name in [norm, "model.embed_tokens.weight"] {
        adapter.tensors.insert(format!("base_model.model.{name}"), base.tensors[name].clone());
    }
    adapter.save(WEIGHTS, &adapter.tensors);
    assert_eq!(tokens(&beside(base.launch(), &[("a", &adapter)]).start(), Some("a")), before);
    adapter.tensors.get_mut(&format!("base_model.model.{norm}")).unwrap().1[3] += 0.5;
    adapter.save(WEIGHTS, &adapter.tensors);
    assert_mentions(&beside(base.launch(), &[("a", &adapter)]).refusal(), &[norm, "differs", "--model-id"]);

    adapter.save(WEIGHTS, &plain);
    let small = beside(base.launch(), &[("a", &adapter)]).flags("--lora-memory-bytes 1000");
    assert_mentions(&small.refusal(), &["an adapter takes", "--lora-memory-bytes"]);
}

#[test]
fn a_reply_does_not_depend_on_the_adapters_beside_it() {
    for name in ["lora-llama", "lora-t5", "lora-experts", "lora-delta-net"] {
        let ((first, base), second) = (Tiny::adapter(name), scaled(name, -0.5));
        let choices = [json!("first"), Value::Null, json!("second")];
        let extras = ways().into_iter().flat_map(|way| choices.clone().map(|it| with(&way, json!({"adapter_id": it}))));
        let launch = || beside(base.launch(), &[("first", &first), ("second", &second)]);
        assert_invariant(launch, 256, &requests(&[PROMPT], &Vec::from_iter(extras)));
    }
}

#[test]
fn the_base_answers_to_the_bit_as_it_does_without_adapters_and_drafts_change_nothing() {
    let (adapter, base) = Tiny::adapter("lora-llama");
    let draft = format!("--speculate 3 --draft-model-id {}", base.folder().display());
    for flags in ["--dtype bfloat16", "--quantize int4"] {
        let served = || beside(base.launch(), &[("tuned", &adapter)]).flags(flags);
        let [plain, server, drafting] =
            [base.launch().flags(flags), served(), served().flags(&draft)].map(|it| it.start());
        let (alone, names) = ([tokens(&plain, None), tokens(&server, Some("tuned"))], [None, Some("tuned")]);
        assert_ne!(alone[0], alone[1]);
        for server in [server, drafting] {
            assert_eq!(at_once(&names.repeat(2), |name| tokens(&server, *name)), [&alone[..], &alone].concat());
        }
    }
}

#[test]
fn a_base_that_was_saved_quantized_answers_as_it_does_with_one_adapter() {
    for (name, format) in [("llama", GPTQ), ("embeddings", Format::Nf4), ("gpt2", Format::Nf4), ("experts", FP8)] {
        let (adapter, _) = Tiny::adapter(&format!("lora-{name}"));
        let base = Quantized::new(adapter.recording["base"].as_str().unwrap(), format).tiny;
        let alone = adapter.launch().env("BASE_MODEL_ID", base.folder()).flags("--dtype float32").start();
        let server = beside(base.launch(), &[("tuned", &adapter)]).flags("--dtype float32").start();
        assert_near(&tokens(&server, Some("tuned")), &tokens(&alone, None), 2e-4);
    }
}

#[test]
fn a_classifier_takes_each_adapters_own_head() {
    let (adapter, _) = Tiny::adapter("lora-bert-classifier");
    let mut base = Tiny::encoder(adapter.recording["base"].as_str().unwrap());
    let head = adapter.tensors.iter().filter(|(name, _)| name.contains(".classifier."));
    for (name, (shape, values)) in head {
        let untrained = Vec::from_iter(values.iter().rev().copied());
        base.tensors.insert(name.trim_start_matches("base_model.model.").into(), (shape.clone(), untrained));
    }
    let labels =
        Vec::from_iter((0..base.tensors["classifier.bias"].1.len()).map(|it| (it.to_string(), format!("LABEL_{it}"))));
    let id2label: serde_json::Map<_, _> = labels.into_iter().map(|(id, label)| (id, label.into())).collect();
    base.set("config.json", json!({"architectures": ["BertForSequenceClassification"], "id2label": id2label}));
    base.save("model.safetensors", &base.tensors);
    let (plain, server) = (base.launch().start(), beside(base.launch(), &[("tuned", &adapter)]).start());
    at_once(list(&adapter.recording["cases"]), |case| {
        let body = json!({"inputs": case["inputs"], "parameters": case["parameters"]});
        assert_near(&server.json("/predict", &with(&body, json!({"model": "tuned"}))), &case["answer"], 1e-4);
        assert_eq!(server.json("/predict", &body), plain.json("/predict", &body));
    });

    adapter.write("config.json", json!({"id2label": {"0": "no", "1": "yes", "2": "maybe"}}).to_string());
    assert_mentions(&beside(base.launch(), &[("tuned", &adapter)]).refusal(), &["`id2label`", "--model-id"]);

    // A refusal ends with its cause, although the adapter's own files have not changed.
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(adapter.folder(), folder.path().join("tuned")).unwrap();
    let server = base.launch().env("LORA_DIR", folder.path()).start();
    let status = || server.post("/predict", &json!({"inputs": "t5", "model": "tuned"})).status();
    assert_eq!(status(), 422);
    adapter.remove("config.json");
    eventually("the adapter is read again", || status() == 200);
}
