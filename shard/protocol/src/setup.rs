//! What a shard is told before its first step, and what it answers.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub folders: Folders,
    /// What to round the weights to. Without it, each keeps the type it was saved in.
    pub precision: Option<Precision>,
    pub compute: Compute,
    /// Unless it is the only shard.
    pub peers: Option<Peers>,
    pub blocks: usize,
    /// The most decoder tokens in one step.
    pub step_tokens: usize,
    /// The most source tokens in one step.
    pub source_tokens: usize,
}

/// What may follow a [`Setup`] in its message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    pub quantization: Option<Quantization>,
    /// A small model that drafts tokens for the other. It is rounded and split in the same way.
    pub draft: Option<Folders>,
}

/// Where a model's files are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folders {
    /// It holds `config.json`.
    pub config: PathBuf,
    pub weights: PathBuf,
    /// A LoRA adapter to merge into the weights.
    pub adapter: Option<PathBuf>,
}

impl Folders {
    pub fn one(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { config: folder.clone(), weights: folder, adapter: None }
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

/// The integers that matrices are rounded to while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantization {
    Int8,
    Int4,
}

impl Quantization {
    pub const ALL: [Self; 2] = [Self::Int8, Self::Int4];
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Quantization::Int8 => "int8",
            Quantization::Int4 => "int4",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compute {
    /// The name of an instruction set, or `reference`. Without it, the fastest that the processor has.
    pub kernels: Option<String>,
    pub threads: usize,
    /// The cores to keep to, if any are listed.
    pub cores: Vec<usize>,
}

/// A shard's place among several. All get the same steps, and the first reports the tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peers {
    pub rank: usize,
    pub ranks: usize,
    /// An empty file for all of them to map.
    pub memory: PathBuf,
}

/// The model is loaded and has run a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ready {
    pub kernels: String,
}

/// How a model uses the pool. Every block is the same size, whichever group takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    pub block_tokens: usize,
    /// The decoder's groups of self-attention layers. A source's keys and values are one more group.
    pub groups: Vec<AttentionType>,
    pub rope_length: Option<RopeLength>,
}

/// Some rotary embeddings turn a position by other angles in a longer sequence, so its keys depend on more than the
/// tokens before it. A sequence's *horizon* is the least length that its positions are turned for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeLength {
    /// The length of a prompt, once it is past this one.
    Prompt { past: usize },
    /// Only whether the prompt is past this length.
    LongPrompt { past: usize },
    /// Whether the whole sequence is. One that grows past it is computed again.
    LongSequence { past: usize },
}

impl RopeLength {
    /// For a sequence of `length` that began as a `prompt`. It is zero where the length makes no difference.
    pub fn of(self, prompt: usize, length: usize) -> usize {
        match self {
            RopeLength::Prompt { past } if prompt > past => prompt,
            RopeLength::LongPrompt { past } if prompt > past => past + 1,
            RopeLength::LongSequence { past } if length > past => past + 1,
            _ => 0,
        }
    }
}

/// How far back a group's layers look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionType {
    Full,
    /// This many positions, the newest included.
    SlidingWindow(usize),
}
