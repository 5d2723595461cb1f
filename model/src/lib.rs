//! What a checkpoint is: its files, its config, its architecture as a spec, and where each of its weights is stored.
//!
//! [`Model::open`] reads only configs and headers, so a checkpoint can be inspected or refused before any shard starts.

mod adapter_files;
mod checkpoint;
mod config;
mod config_file;
mod cost;
mod families;
mod formats;
mod gguf;
mod kind;
mod lora;
pub mod manifest;
mod memory;
mod model;
mod modules;
mod overlay;
mod purpose;
mod random;
mod resolver;
mod saved_quantization;
pub mod spec;
mod speech;
mod step_defaults;
mod vision;
mod weights;

pub use adapter_files::AdapterFiles;
pub use checkpoint::WeightFiles;
pub use config::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
pub use config_file::ConfigFile;
pub use gguf::ImageSettings;
pub use kind::ModelKind;
pub use memory::{Capacity, Machine, MemoryPlan, RequestedLimits};
pub use model::{Model, StackShape};
pub use modules::Modules;
pub use overlay::Overlay;
pub use purpose::PoolerOutput;
pub use random::random_matrix;
pub use saved_quantization::SavedQuantization;
pub use speech::SpeechShape;
pub use vision::TileBound;
