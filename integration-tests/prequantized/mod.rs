//! Checkpoints that were saved quantized: their weights are the file's own, whole and on shards.

mod activation_scales;
mod adapters;
mod recorded;
mod refusals;
mod serving;
mod weights;
pub mod writer;

use std::path::Path;

use penstock_model::Model;
use penstock_protocol::{Folders, Precision};

fn open(folder: &Path) -> Model {
    let model = Model::open(&Folders::one(folder), Some(Precision::Float32));
    model.unwrap_or_else(|error| panic!("{}", error.cause))
}
