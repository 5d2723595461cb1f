//! What a shard is told before its first step, and what it answers.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The folder that holds `config.json`.
    pub folder: PathBuf,
    /// The folder that holds the weight files.
    pub weights_folder: PathBuf,
    /// What to round the weights to. Without it, each keeps the type it was saved in.
    pub precision: Option<Precision>,
    pub compute: Compute,
    pub blocks: usize,
    /// The most decoder tokens in one step.
    pub step_tokens: usize,
    /// The most source tokens in one step.
    pub source_tokens: usize,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compute {
    /// The name of an instruction set, or `reference`. Without it, the fastest that the processor has.
    pub kernels: Option<String>,
    pub threads: usize,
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
    pub groups: Vec<Reach>,
}

/// How far back a group's layers look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Full,
    /// This many positions, the newest included.
    Window(usize),
}

/// Why the server cannot start, and what its user can do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadError {
    pub cause: String,
    pub remedy: String,
}

impl LoadError {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n{}", self.cause, self.remedy)
    }
}

impl std::error::Error for LoadError {}
