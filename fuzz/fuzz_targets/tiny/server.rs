//! The routes in front of a one-layer Llama, whose shard is a thread.

use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use metrics_exporter_prometheus::PrometheusBuilder;
use penstock_model::Model;
use penstock_protocol::{Compute, Device, Folders, Frame, FromShard, Setup, ToShard, WorkerSize};
use penstock_router::api::{Platforms, routes};
use penstock_router::engine::{Engine, EngineOptions};
use penstock_router::http::Access;
use penstock_router::registry::{Registry, ServedModel};
use penstock_router::service::{
    Defaults, GenerationConfig, GrammarLimits, Identity, ModelFacts, RequestLimits, Service, Task, Validator,
};
use penstock_scheduler::Limits as BatchLimits;
use penstock_tokenizer::{ChatTemplate, Tokenizer};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};

const WIDTH: usize = 16;
const VOCABULARY: usize = 264;
const LENGTH: usize = 384;
const BLOCKS: usize = 64;
const SEQUENCES: usize = 12;
const TEMPLATE: &str = "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}\
    {% for it in messages %}{{ it.role[0] }}{{ it.content }}\
    {% for call in it.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}\
    {% if enable_thinking %}<think>{% endif %}";

pub fn start() -> Router {
    let scratch = tempfile::tempdir().expect("a temporary folder");
    let folders = Folders::one(scratch.path());
    save(scratch.path());
    let layout = Model::open(&folders, None).expect("it opens").cache_layout();
    let batch = BatchLimits {
        layout,
        blocks: BLOCKS,
        slots: 0,
        slot_bytes: 0,
        prefill_tokens: 64,
        sequences: SEQUENCES,
        requests: usize::MAX,
        images: None,
    };
    let options = EngineOptions {
        speculation: Default::default(),
        overlaps: false,
        step_timeout: None,
        unread_tokens: NonZeroUsize::MAX,
    };
    let engine = Engine::spawn(batch.clone(), options, Default::default()).expect("the engine starts");
    drop(engine.attach(vec![shard(folders)]).expect("the engine takes the shard"));

    // Half the tokens end an output, so that most are short.
    let fields = Map::from_iter([("eos_token_id".into(), json!(Vec::from_iter(128..256)))]);
    let generation = GenerationConfig { origin: "generation_config.json".into(), fields, has_encoder: false };
    let validator = Validator {
        tokenizer: Arc::new(Tokenizer::load(scratch.path(), &Default::default()).expect("the tokenizer loads")),
        template: ChatTemplate::new(Some(TEMPLATE.into()), Map::new()),
        traits: Default::default(),
        images: Err("it has no vision tower".into()),
        defaults: Defaults::read(generation).expect("the defaults are valid"),
        model: ModelFacts { input_vocabulary: VOCABULARY, output_vocabulary: VOCABULARY },
        limits: RequestLimits {
            concurrent_requests: 4,
            input_tokens: LENGTH - 1,
            total_tokens: LENGTH,
            choices: 3,
            beams: 3,
            stop_sequences: 4,
            top_tokens: 5,
            prompts: 4,
        },
        batch,
    };
    let (model_id, dtype, device) = ("tiny".into(), "float32".into(), "cpu".into());
    let identity = Identity { model_id, sha: None, pipeline_tag: None, dtype, device, validation_workers: 1 };
    let grammars = GrammarLimits { bytes: 256 << 10, time: Duration::from_secs(5), trial: None };
    let mut service = Service::new(identity, validator, Task::Generate, engine, Some(grammars));
    service.input_key = Some("Description".into());
    let platforms = Platforms { response_store_bytes: 1 << 16, ..Platforms::default() };
    let access = Access { keys: Default::default(), browsers: Default::default(), payload_limit: 1 << 16 };
    let registry = Registry::new([ServedModel::new(service)]);
    routes(registry, access, platforms, PrometheusBuilder::new().build_recorder().handle())
}

fn shard(folders: Folders) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().expect("a pair of sockets");
    std::thread::spawn(|| penstock_shard::serve(theirs).expect("the shard takes every step"));
    let device = Device::Cpu(Compute { prefaults: true, kernels: None, threads: 1, cores: Vec::new() });
    let size = WorkerSize { blocks: BLOCKS, slots: 0, step_tokens: 64 + SEQUENCES, source_tokens: 0 };
    let setup = Setup {
        folders,
        draft: None,
        own_head: false,
        serves_adapters: false,
        precision: None,
        quantization: None,
        kv_cache_dtype: None,
        vision: None,
        device,
        peers: None,
        size,
    };
    let mut frame = Frame::default();
    frame.send(&mut &ours, &ToShard::Load(setup.into())).expect("the shard listens");
    assert!(matches!(frame.receive(&mut &ours), Ok(FromShard::Ready { .. })), "the model loads");
    ours
}

fn save(folder: &Path) {
    let layer = |name: &str| format!("model.layers.0.{name}.weight");
    let attention = ["q", "k", "v", "o"].map(|part| layer(&format!("self_attn.{part}_proj")));
    let matrices = attention.into_iter().chain(["gate", "up", "down"].map(|part| layer(&format!("mlp.{part}_proj"))));
    let norms = [layer("input_layernorm"), layer("post_attention_layernorm"), "model.norm.weight".into()];
    let tables = ["model.embed_tokens.weight", "lm_head.weight"].map(|name| (name.to_owned(), vec![VOCABULARY, WIDTH]));
    let shapes =
        matrices.map(|name| (name, vec![WIDTH, WIDTH])).chain(norms.map(|name| (name, vec![WIDTH]))).chain(tables);
    let values: Vec<u8> =
        (0..2 * VOCABULARY * WIDTH).flat_map(|index| ((index * index) as f32).sin().to_le_bytes()).collect();
    let tensors = shapes.enumerate().map(|(index, (name, shape))| {
        let bytes = &values[4 * WIDTH * index..][..4 * shape.iter().product::<usize>()];
        (name, TensorView::new(Dtype::F32, shape, bytes).expect("the shape fits"))
    });
    let config = json!({
        "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1,
        "num_attention_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "rms_norm_eps": 1e-6,
    });
    for (file, content) in [
        ("model.safetensors", safetensors::serialize(tensors, None).expect("the tensors can be written")),
        ("config.json", config.to_string().into()),
        ("tokenizer.json", super::tokenizers::byte_level().to_string().into()),
    ] {
        std::fs::write(folder.join(file), content).expect("room for a file");
    }
}
