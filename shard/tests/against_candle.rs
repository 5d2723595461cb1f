//! The whole forward pass, on every back end, against candle's own Llama and T5.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::{D, DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::{llama, t5};
use penstock_kernels::Backend;
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::reference::Reference;
use penstock_model::spec::Part;
use penstock_model::{Model, ModelKind};
use penstock_protocol::{
    Change, Entry, Folders, LAST_SAMPLED, SamplingMetadata, Source, SourceView, Step, StepOutput, TableEdit, Token,
    Want, WorkerSize,
};
use penstock_shard::Worker;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

const VOCABULARY: usize = 53;
const CPU: &Device = &Device::Cpu;

/// Saves random values for the weights that `build` asks for.
fn save(folder: &Path, config: &Value, build: impl FnOnce(VarBuilder)) -> Model {
    let (weights, rng) = (VarMap::new(), &mut StdRng::seed_from_u64(1));
    build(VarBuilder::from_varmap(&weights, DType::F32, CPU));
    let mut variables: Vec<_> = weights.data().lock().unwrap().clone().into_iter().collect();
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    for (_, variable) in variables {
        let middle = if variable.rank() == 1 { 1.0 } else { 0.0 };
        let values = (0..variable.elem_count()).map(|_| middle + rng.random_range(-0.3..0.3_f32)).collect();
        variable.set(&Tensor::from_vec(values, variable.shape(), CPU).unwrap()).unwrap();
    }
    weights.save(folder.join("model.safetensors")).unwrap();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    Model::open(&Folders::one(folder), None).unwrap()
}

fn worker<B: Backend>(backend: B, model: &Model) -> Worker<B> {
    Worker::new(backend, model, None, WorkerSize { blocks: 8, slots: 0, step_tokens: 64, source_tokens: 256 }, None)
        .unwrap()
}

/// The logprob of every token after `tokens`, which go in as two chunks and then one token.
fn logprobs<B: Backend>(backend: B, model: &Model, source: &[Token], tokens: &[Token]) -> Vec<f32> {
    let mut worker = worker(backend, model);
    // So many other sources come first that the encoder takes two passes.
    let mut sources = vec![Source::of_tokens(vec![1], vec![4]); 200];
    sources.push(Source::of_tokens(source.to_vec(), vec![7, 0, 3]));
    sources.retain(|_| model.kind() == ModelKind::EncoderDecoder);
    let open = Change::Open {
        adapter: None,
        sequence: 1,
        sampling: Arc::new(SamplingMetadata { top: VOCABULARY, ..SamplingMetadata::default() }),
        prompt_len: tokens.len(),
        rope_length: 0,
        tokens: Vec::new(),
        source: sources.last().map(|it| SourceView { len: source.len(), table: it.table.clone() }),
    };
    worker.step(Step { changes: vec![open], sources, ..Step::default() }).unwrap();

    let mut feed = |positions: std::ops::Range<usize>, want: Want| {
        let (position, tables) = (positions.start, vec![TableEdit { keep: 0, append: vec![5, 1, 2] }]);
        let entry = Entry {
            sequence: 1,
            position,
            tokens: tokens[positions].to_vec(),
            tables,
            state: Default::default(),
            score: Vec::new(),
            want,
        };
        worker.step(Step { entries: vec![entry], ..Step::default() }).unwrap().outcomes
    };
    feed(0..tokens.len() / 2, Want::Nothing);
    feed(tokens.len() / 2..tokens.len() - 1, Want::Nothing);
    let mut top = feed(tokens.len() - 1..tokens.len(), Want::Sample(0..1)).remove(0).1.unwrap().top;
    top.sort_by_key(|scored| scored.token);
    top.iter().map(|scored| scored.logprob).collect()
}

fn check(model: &Model, source: &[Token], tokens: &[Token], logits: Tensor) {
    let expected: Vec<f32> =
        candle_nn::ops::log_softmax(&logits, D::Minus1).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    let on_cpus = Isa::available().into_iter().map(|isa| logprobs(Cpu::new(isa, 2).unwrap(), model, source, tokens));
    for got in on_cpus.chain([logprobs(Reference, model, source, tokens)]) {
        assert_eq!(got.len(), VOCABULARY);
        assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?} is not {expected:?}");
    }
}

fn tokens(count: u32, stride: u32) -> Vec<Token> {
    (0..count).map(|at| at * stride % VOCABULARY as u32).collect()
}

fn batch_of_one(tokens: &[Token]) -> Tensor {
    Tensor::new(tokens, CPU).unwrap().unsqueeze(0).unwrap()
}

fn tiny_llama(folder: &Path) -> (Model, llama::Config) {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 36, "intermediate_size": 50,
        "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "rope_theta": 500.0, "max_position_embeddings": 64, "tie_word_embeddings": true,
    });
    let theirs = serde_json::from_value::<llama::LlamaConfig>(config.clone()).unwrap().into_config(false);
    (save(folder, &config, |weights| drop(llama::Llama::load(weights, &theirs).unwrap())), theirs)
}

#[test]
fn llama_with_its_head_tied() {
    let folder = tempfile::tempdir().unwrap();
    let (model, theirs) = tiny_llama(folder.path());
    assert_eq!(model.fallbacks(), ["lm_head.weight ← model.embed_tokens.weight: tied"]);

    // Candle is told that the head is its own tensor, so it gets it through the resolver.
    let (slots, mut weights) = (model.spec.network.slots(), HashMap::new());
    let mut add =
        |part: &Part, values| weights.insert(part.name.clone(), Tensor::from_vec(values, &*part.shape, CPU).unwrap());
    for slot in &slots.matrices {
        slot.parts.iter().zip(model.read_floats(slot).unwrap()).for_each(|(part, it)| _ = add(part, it));
    }
    slots.vectors.iter().for_each(|slot| _ = add(&slot.0[0], model.read_vector(slot).unwrap()));
    let weights = VarBuilder::from_tensors(weights, DType::F32, CPU);
    let network = llama::Llama::load(weights, &llama::Config { tie_word_embeddings: false, ..theirs.clone() }).unwrap();
    let (tokens, mut cache) = (tokens(41, 7), llama::Cache::new(false, DType::F32, &theirs, CPU).unwrap());
    check(&model, &[], &tokens, network.forward(&batch_of_one(&tokens), 0, &mut cache).unwrap());
}

#[test]
fn a_sequence_may_be_forked_and_closed_while_its_token_is_in_flight() {
    let folder = tempfile::tempdir().unwrap();
    let (model, _) = tiny_llama(folder.path());
    let step = |changes: Vec<Change>, sequence, position, tokens: Vec<Token>| {
        let tables = vec![TableEdit { keep: 0, append: vec![2] }];
        let entry = Entry {
            sequence,
            position,
            tokens,
            tables,
            state: Default::default(),
            score: Vec::new(),
            want: Want::Sample(0..1),
        };
        Step { changes, entries: vec![entry], ..Step::default() }
    };
    let sampling = Arc::new(SamplingMetadata { presence_penalty: Some(0.5), ..SamplingMetadata::default() });
    let open = Change::Open {
        adapter: None,
        sequence: 1,
        sampling,
        prompt_len: 5,
        rope_length: 0,
        tokens: Vec::new(),
        source: None,
    };
    let first = step(vec![open], 1, 0, tokens(5, 7));
    let second = |token| step(vec![Change::Fork { from: 1, to: 2 }, Change::Close(1)], 2, 5, vec![token]);
    let sample = |mut output: StepOutput| output.outcomes.remove(0).1.unwrap().next[0];

    let mut lockstep = worker(Reference, &model);
    let one = sample(lockstep.step(first.clone()).unwrap());
    let two = sample(lockstep.step(second(one.token)).unwrap());

    let (mut overlapping, mut outputs) = (worker(Reference, &model), Vec::new());
    for step in [first, second(LAST_SAMPLED)] {
        overlapping.begin(step, |sent| outputs.extend(sent.into_output())).unwrap();
    }
    outputs.extend(overlapping.finish().unwrap());
    assert_eq!(outputs.into_iter().map(sample).collect::<Vec<_>>(), [one, two]);
}

/// Candle departs from transformers in how it scales a tied head, and in the decoder's biases past eight positions, so
/// this keeps clear of both.
#[test]
fn t5_plain_and_gated() {
    for projection in ["relu", "gated-gelu"] {
        let config = json!({
            "model_type": "t5", "vocab_size": VOCABULARY, "d_model": 20, "d_kv": 7, "d_ff": 33, "num_layers": 2,
            "num_decoder_layers": 3, "num_heads": 3, "relative_attention_num_buckets": 32, "dropout_rate": 0.0,
            "layer_norm_epsilon": 1e-6, "initializer_factor": 1.0, "feed_forward_proj": projection,
            "tie_word_embeddings": false, "is_encoder_decoder": true, "use_cache": true, "pad_token_id": 0, "eos_token_id": 1,
        });
        let (theirs, folder) = (serde_json::from_value(config.clone()).unwrap(), tempfile::tempdir().unwrap());
        let mut network = None;
        let model = save(folder.path(), &config, |weights| {
            network = t5::T5ForConditionalGeneration::load(weights, &theirs).ok()
        });
        let (mut network, source, tokens) = (network.unwrap(), tokens(37, 5), tokens(8, 11));
        let encoded = network.encode(&batch_of_one(&source)).unwrap();
        check(&model, &source, &tokens, network.decode(&batch_of_one(&tokens), &encoded).unwrap());
    }
}
