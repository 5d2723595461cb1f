//! An adapter on a quantized base answers as it does merged into the dequantized one, which `adapters` holds against PEFT.

use std::collections::BTreeMap;

use penstock_kernels::{Dtype, WeightPart};
use penstock_model::spec::Role;
use penstock_model::{Model, random_matrix};
use penstock_protocol::Folders;
use serde_json::json;

use super::writer::{FP8, Format, GPTQ, Quantized};
use crate::batching::{assert_invariant, requests, ways};
use crate::gguf_weights::TinyGguf;
use crate::quantized::{first_logprobs, mean_distance};
use crate::support::{Launch, Tiny, assert_mentions, list};

const WEIGHTS: &str = "adapter_model.safetensors";

/// A recorded adapter on its base in `format`.
struct Case {
    name: String,
    adapter: Tiny,
    base: Quantized,
}

impl Case {
    fn new(name: &str, format: Format) -> Self {
        let (adapter, _) = Tiny::adapter(&format!("lora-{name}"));
        let base = Quantized::new(adapter.recording["base"].as_str().unwrap(), format);
        Self { name: format!("{name} in {format:?}"), adapter, base }
    }

    /// Gives each of its modules a trained length.
    fn with_dora(mut self) -> Self {
        let magnitude = |(name, (shape, _)): (&String, &(Vec<usize>, Vec<f32>))| {
            let module = name.strip_suffix("lora_B.weight").or(name.strip_suffix("lora_embedding_B"))?;
            let lengths = Vec::from_iter((0..shape[0]).map(|output| 1.0 + (output % 7) as f32 / 5.0));
            Some((format!("{module}lora_magnitude_vector"), (vec![shape[0]], lengths)))
        };
        self.adapter.tensors.extend(Vec::from_iter(self.adapter.tensors.iter().filter_map(magnitude)));
        self.adapter.save(WEIGHTS, &self.adapter.tensors);
        self.adapter.set("adapter_config.json", json!({"use_dora": true}));
        self
    }

    fn on(&self, base: &Tiny) -> &Tiny {
        self.adapter.set("adapter_config.json", json!({"base_model_name_or_path": base.folder()}));
        &self.adapter
    }

    fn open(&self, adapted: bool) -> Model {
        let adapter = adapted.then(|| self.adapter.folder().into());
        Model::open(&Folders { adapter, ..Folders::one(self.base.tiny.folder()) }, None).unwrap()
    }

    /// Each of the `runs` has its flags and the error that it may have.
    #[track_caller]
    fn check(&self, runs: &[(&str, f64)]) -> &Self {
        let exact = first_logprobs(self.on(&self.base.twin), "--threads 1").concat();
        for &(flags, most) in runs {
            let error = mean_distance(&first_logprobs(self.on(&self.base.tiny), flags).concat(), &exact);
            assert!(error < most, "{} with {flags:?} is off by {error}", self.name);
        }
        self
    }
}

/// How many of the model's weights reach the back end as codes.
fn codes(model: &Model) -> usize {
    let slots = model.spec.network.slots().matrices;
    let parts = slots.iter().flat_map(|slot| model.read_matrix(slot).unwrap());
    parts.filter(|part| matches!(part, WeightPart::Quantized(_))).map(|part| part.rows() * part.columns()).sum()
}

/// Those of the first few tokens that follow `inputs`.
pub(super) fn logprobs(launch: Launch, inputs: &str) -> Vec<f64> {
    let reply = launch.start().generate(inputs, json!({"max_new_tokens": 6, "ignore_eos": true}));
    list(&reply["details"]["tokens"]).iter().map(|token| token["logprob"].as_f64().unwrap()).collect()
}

const WHOLE: (&str, f64) = ("--dtype float32 --threads 2", 2e-4);
const SHARDS: (&str, f64) = ("--dtype float32 --num-shard 2", 2e-4);

#[test]
fn a_lora_of_any_family_leaves_its_base_quantized() {
    let dense = ["llama", "embeddings", "gpt2", "phi3", "t5", "bias", "parameter", "latent", "delta-net", "streams"];
    let others = ["mamba", "experts", "gpt-oss", "llama4", "gemma4", "wrapped", "t5gemma2", "longt5", "led"];
    let in_turn = dense.into_iter().zip([Format::Nf4, GPTQ].into_iter().cycle());
    for (name, format) in in_turn.chain(others.map(|name| (name, FP8))) {
        let case = Case::new(name, format);
        case.check(&[WHOLE, SHARDS]);
        assert_eq!(codes(&case.open(true)), codes(&case.open(false)), "{name}");
    }
}

#[test]
fn dora_takes_its_lengths_from_the_dequantized_weights() {
    for name in ["llama", "embeddings", "phi3", "latent", "delta-net"] {
        let case = Case::new(name, Format::Nf4).with_dora();
        case.check(&[SHARDS]);
        assert_eq!(codes(&case.open(true)), codes(&case.open(false)), "{name}");
    }
}

#[test]
fn saved_modules_and_trained_rows_replace_only_their_own_weights() {
    for name in ["new-tokens", "neox", "token-rows-apart", "token-rows-t5", "token-rows-marian", "rows-alone"] {
        Case::new(name, FP8).check(&[SHARDS]);
    }
    let case = Case::new("token-rows", Format::Nf4);
    case.check(&[WHOLE, SHARDS]);
    // Three rows were trained, in the embedding and in the head.
    assert_eq!(codes(&case.open(true)), codes(&case.open(false)) - 2 * 3 * 36);
}

#[test]
fn an_embedding_with_a_lora_still_shares_its_codes_with_the_head() {
    let case = Case::new("embeddings", FP8);
    let (model, bare) = (case.open(true), case.open(false));
    let [table, head] = [&model.spec.network.main.embedding.tokens, model.head().unwrap()];
    assert_eq!(model.shared_as(table), model.shared_as(head));
    assert!(model.read_lora(table).unwrap().is_some() && model.read_lora(head).unwrap().is_none());
    // The rank is three, in the table of 37 rows and in two layers' queries, and a value takes two bytes.
    assert_eq!(model.weight_bytes() - bare.weight_bytes(), 2 * 3 * (37 + 36 + 2 * (36 + 36)));
}

#[test]
fn by_default_a_reply_is_near_the_exact_one_and_the_same_in_any_batch() {
    for name in ["llama", "experts", "latent"] {
        let case = Case::new(name, Format::Nf4);
        let adapter = case.check(&[("", 0.2), ("--dtype float32 --kernels reference", 2e-4)]).on(&case.base.tiny);
        assert_mentions(&adapter.launch().start().start_log, &["computed beside"]);
        assert_invariant(|| adapter.launch(), 256, &requests(&["t5 t6 t7 t8 t9", "t11 t4", "t20"], &ways()));
    }
}

#[test]
fn a_gguf_file_takes_an_adapter_in_transformers_names_and_order() {
    // The converter permutes, cuts or transposes some tensors of each. Both files have the same values.
    for name in ["llama", "gpt2", "deepseek-v3", "qwen3-next"] {
        let files = [false, true].map(|is_quantized| TinyGguf::new(name, |_| is_quantized));
        let (adapter, _) = Tiny::adapter("lora-phi3");
        let mut tensors = BTreeMap::new();
        let slots = Model::open(&Folders::of_gguf(files[1].save()), None).unwrap().spec.network.slots();
        for part in slots.matrices.iter().filter(|slot| slot.role == Role::Projection).flat_map(|slot| &slot.parts) {
            let (Some(module), &[rows, columns]) = (part.name.strip_suffix("weight"), &part.shape[..]) else {
                continue;
            };
            let [outputs, inputs] = if name == "gpt2" { [columns, rows] } else { [rows, columns] };
            for (role, [rows, columns]) in [("A", [3, inputs]), ("B", [outputs, 3])] {
                let name = format!("base_model.model.{module}lora_{role}.weight");
                let values = random_matrix(&name, rows, columns, Dtype::F32).into_f32();
                tensors.insert(name, (vec![rows, columns], values));
            }
        }
        adapter.save(WEIGHTS, &tensors);
        let inputs = files[0].cases[0]["inputs"].as_str().unwrap();
        let on = |file: &TinyGguf| adapter.launch().env("BASE_MODEL_ID", file.save());
        let [bare, merged, beside] = [files[0].launch(), on(&files[0]), on(&files[1])]
            .map(|launch| logprobs(launch.flags("--dtype float32"), inputs));
        let [error, change] = [beside, bare].map(|other| mean_distance(&other, &merged));
        assert!(error < 2e-4 && change > 2e-3, "{name} is off by {error}, and the adapter changes it by {change}");
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn cuda_computes_a_lora_in_replayed_steps_as_the_cpu_does() {
    let small = "--dtype float32 --max-concurrent-requests 2 --max-beams 1 --max-batch-prefill-tokens 16 \
                 --max-input-tokens 16 --max-batch-total-tokens 64";
    for (name, flags) in [("embeddings", "--num-shard 2"), ("token-rows", ""), ("latent", ""), ("gpt-oss", "")] {
        let case = Case::new(name, FP8);
        let launch = || case.on(&case.base.tiny).launch().flags(small).flags(flags);
        let on_gpu = launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
        let [cpu, gpu] = [launch(), on_gpu].map(|launch| logprobs(launch, "t5 t30 t17 t8"));
        assert!(mean_distance(&gpu, &cpu) < 2e-3, "{name}: {gpu:?} is not near {cpu:?}");
    }
}
