//! An `mmproj` file, in which llama.cpp keeps the vision tower that goes with a GGUF model. As with the model, its
//! metadata becomes the settings that transformers would have saved, and its tensors take transformers' names.

mod settings;
mod tensors;

use std::collections::HashSet;
use std::path::Path;

use penstock_gguf::{Gguf, Metadata};
use penstock_protocol::LoadError;

pub use self::settings::ImageSettings;
use self::tensors::Converted;
use super::tensors::{Tensors, check_types};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::families::vision;
use crate::spec::{MatrixSlot, ModelSpec, Tower, VectorSlot};

pub(crate) struct Mmproj {
    pub(crate) tower: Tower<MatrixSlot, VectorSlot>,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) settings: ImageSettings,
}

impl Mmproj {
    /// Opens the `file` for the model in the GGUF file `model`, which has this `spec`.
    pub(crate) fn open(file: &Path, model: &Path, spec: &ModelSpec) -> Result<Self, LoadError> {
        let gguf = Gguf::open(file)?;
        let settings = settings::read(&gguf, &Metadata::read(model)?, spec)?;
        check_types(&gguf)?;
        let config =
            Config::new(format!("the config that follows from {}", gguf.metadata.file), settings.config.clone());
        let tower = vision::describe(&config, spec).expect("the config has a tower")?;

        let mut converted = Converted { tensors: Tensors::new(&gguf), tower: &tower };
        let (slots, mut seen) = (tower.slots(), HashSet::new());
        let parts = slots.parts().filter(|part| !part.name.is_empty() && seen.insert(&part.name));
        let tensors = parts.filter_map(|part| Some((part.name.clone(), converted.tensor(part)?))).collect();
        // The file may have an audio tower too. The decoder has its own embedding for Pixtral's line break.
        converted.tensors.finish(|name| ["a.", "mm.a.", "v.token_embd."].iter().any(|it| name.starts_with(it)))?;
        Ok(Self { checkpoint: Checkpoint::of_gguf(tensors), tower, settings })
    }
}
