//! What a shard is told before its first step, and what it answers.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::VisionSetup;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub folders: Folders,
    /// The draft model or EAGLE-3 head for speculative decoding. It is converted, quantized and sharded like the served
    /// model.
    pub draft: Option<Folders>,
    /// Whether the served model's own MTP head drafts instead.
    pub own_head: bool,
    /// Whether requests may choose adapters.
    pub serves_adapters: bool,
    /// The dtype to convert the weights to. Without it, each keeps the dtype that it was saved in, but for float32
    /// on a GPU.
    pub precision: Option<Precision>,
    pub quantization: Option<Quantization>,
    /// Without it, the KV cache's type follows the weights'.
    pub kv_cache_dtype: Option<KvCacheDtype>,
    /// Without it, a vision tower is not loaded.
    pub vision: Option<VisionSetup>,
    pub device: Device,
    /// `None` for the only shard.
    pub peers: Option<Peers>,
    pub size: WorkerSize,
}

/// What a worker allocates its KV cache and its activation buffers for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WorkerSize {
    /// On a GPU these blocks serve only the warm-up, after which the cache is allocated again.
    pub blocks: usize,
    /// The slots for recurrent state. A warm-up needs none.
    pub slots: usize,
    /// The most decoder tokens in one step.
    pub step_tokens: usize,
    /// The most tokens of sources, or of pooling inputs, in one step.
    pub source_tokens: usize,
}

impl WorkerSize {
    /// The state slots of a draft model with recurrent layers. It needs one for each token of a step's drafts.
    pub const DRAFT_SLOTS: usize = 32;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Device {
    Cpu(Compute),
    /// A shard takes the GPU whose index is its rank.
    Gpu(GpuSetup),
}

/// Where a model's files are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folders {
    /// The folder that holds `config.json`.
    pub config: PathBuf,
    pub weights: PathBuf,
    /// A GGUF file that is the whole model, or the first file of a split one. `config` and `weights` are then its
    /// folder, in which nothing else is read.
    pub gguf: Option<PathBuf>,
    /// The GGUF file with that model's vision tower.
    pub mmproj: Option<PathBuf>,
    /// A LoRA adapter to merge into the weights.
    pub adapter: Option<PathBuf>,
    /// A JSON object of fields that take the place of those in the model's config.
    pub config_overrides: Option<String>,
}

impl Folders {
    pub fn one(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self {
            config: folder.clone(),
            weights: folder,
            gguf: None,
            mmproj: None,
            adapter: None,
            config_overrides: None,
        }
    }

    pub fn of_gguf(file: impl Into<PathBuf>) -> Self {
        let file = file.into();
        Self { gguf: Some(file.clone()), ..Self::one(file.parent().unwrap_or(&file)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    Float32,
    Bfloat16,
    Float16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Precision::Float32 => "float32",
            Precision::Bfloat16 => "bfloat16",
            Precision::Float16 => "float16",
        })
    }
}

/// The type that weight matrices are quantized to while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantization {
    Int8,
    Int4,
    /// E4M3, with a scale for each output.
    Fp8,
}

impl Quantization {
    pub const ALL: [Self; 3] = [Self::Int8, Self::Int4, Self::Fp8];
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Quantization::Int8 => "int8",
            Quantization::Int4 => "int4",
            Quantization::Fp8 => "fp8",
        })
    }
}

/// The 8-bit type that a KV cache is quantized to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvCacheDtype {
    Int8,
    Fp8E4m3,
    Fp8E5m2,
}

impl fmt::Display for KvCacheDtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            KvCacheDtype::Int8 => "int8",
            KvCacheDtype::Fp8E4m3 => "fp8_e4m3",
            KvCacheDtype::Fp8E5m2 => "fp8_e5m2",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compute {
    /// Whether an idle shard may touch the KV cache ahead of its use. It may not if part of that is another model's.
    pub prefaults: bool,
    /// The name of an instruction set, or `reference`. Without it, the shard takes the fastest that the CPU has.
    pub kernels: Option<String>,
    pub threads: usize,
    /// The cores to pin the threads to. An empty list pins nothing.
    pub cores: Vec<usize>,
}

/// A shard's place under tensor parallelism. All ranks get the same steps, and rank 0 reports the outcomes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peers {
    pub rank: usize,
    pub ranks: usize,
    /// An empty file that all ranks map, for their collectives.
    pub memory: PathBuf,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuSetup {
    pub batch_invariant: bool,
    /// Whether decode steps are replayed as CUDA graphs.
    pub graphs: bool,
    /// The share of the GPU's memory that the shard may take.
    pub memory_fraction: f64,
    pub largest_step: LargestStep,
}

/// The most that one step can hold, which is what a warm-up runs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LargestStep {
    pub sequences: usize,
    /// Decoder tokens beyond one for each sequence.
    pub prefill_tokens: usize,
    /// The tokens of all its sources, or pooling inputs, together.
    pub source_tokens: usize,
    /// The longest decoder sequence.
    pub length: usize,
    /// The longest source or pooling input.
    pub source_length: usize,
    /// How many top logprobs one position may report.
    pub top: usize,
}

/// The GPU memory that a shard has left for its KV cache after the warm-up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FreeMemory {
    /// The GPU and the versions of its libraries, for the log.
    pub card: String,
    pub bytes: usize,
    /// What one KV cache block takes on this shard.
    pub block_bytes: usize,
    /// What one state slot takes on this shard.
    pub slot_bytes: usize,
}
