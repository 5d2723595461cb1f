//! Finds a model's vision tower. A model whose tower cannot be used still serves text.

use penstock_protocol::{Folders, LoadError};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::gguf::{ImageSettings, Mmproj};
use crate::resolver::{Adapter, Resolved};
use crate::spec::{MatrixSlot, ModelSpec, Tower, VectorSlot};
use crate::{ModelKind, families};

pub(crate) type TowerSpec = Tower<MatrixSlot, VectorSlot>;

/// The largest tile that a model's processor makes.
#[derive(Clone, Copy)]
pub struct TileBound {
    pub pixels: usize,
    /// Whether a flag has set it. Otherwise the plan may lower it to save memory.
    pub is_asked: bool,
}

pub(crate) struct Vision {
    pub(crate) tower: TowerSpec,
    /// What an `mmproj` file has in place of transformers' settings.
    pub(crate) converted: Option<ImageSettings>,
}

impl Vision {
    /// Finds the tower that feeds the model of this `spec`, and adds its tensors to `resolved`. It is `None` if neither
    /// the config nor an `mmproj` file describes one.
    pub(crate) fn find(
        folders: &Folders,
        (config, spec): (&Config, &ModelSpec),
        (checkpoint, adapter): (&Checkpoint, Option<&Adapter>),
        resolved: &mut Resolved,
    ) -> Option<Result<Box<Self>, LoadError>> {
        let mut add = |tower: TowerSpec, checkpoint: &Checkpoint, converted| {
            resolved.add_tower(spec, &tower.slots(), checkpoint, adapter).map(|()| Box::new(Self { tower, converted }))
        };
        match folders.mmproj.as_ref().zip(folders.gguf.as_ref()) {
            _ if ModelKind::of(spec) != ModelKind::Decoder => None,
            Some((file, model)) => {
                Some(Mmproj::open(file, model, spec).and_then(|it| add(it.tower, &it.checkpoint, Some(it.settings))))
            }
            None => Some(families::vision::describe(config, spec)?.and_then(|tower| add(tower, checkpoint, None))),
        }
    }
}
