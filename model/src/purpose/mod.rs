//! Whether a model generates, classifies or embeds. Its config says what class it was saved from, and the files beside
//! it may know better. A head that is not served is refused, so that no model is served as something else.

mod declared;
mod saved;

use std::path::PathBuf;

use penstock_protocol::{Folders, LoadError, Token};

pub(crate) use self::declared::read_config;
pub(crate) use self::saved::{check_unused, follow_saved_head, require_classifier};
use crate::checkpoint::{Checkpoint, check_quantization};
use crate::config_file::ConfigFile;
use crate::families::{self, FamilyKind};
use crate::resolver::Adapter;
use crate::spec::{Head, Pooling};
use crate::{Model, ModelKind, WeightFiles};

/// What a pooling model gives for a text.
#[derive(Clone, Debug)]
pub struct PoolerOutput {
    /// Whether it is a logit for each label, and not an embedding.
    pub classifies: bool,
    pub len: usize,
    /// Whether the model ends by scaling it to unit length. That is left to the router, as a request may turn it off.
    pub is_normalized: bool,
    pub pools_prompt: bool,
    /// A token that each input must have, since the head reads the model's output there.
    pub end_token: Option<Token>,
    /// It describes the pooling and the layers after it.
    pub description: String,
    /// Where sentence-transformers keeps its settings, if that library saved the model.
    pub modules_folder: Option<PathBuf>,
}

impl Model {
    /// It is `None` for a model that generates.
    pub fn output(&self) -> Option<PoolerOutput> {
        let head = &self.spec.network.head;
        head.pooler().map(|pooler| PoolerOutput {
            classifies: matches!(head, Head::Labels(_)),
            len: pooler.widths(self.spec.hidden_size()).last().unwrap_or_default(),
            is_normalized: pooler.unnormalized().len() < pooler.stages.len(),
            pools_prompt: self.pools_prompt,
            end_token: if let [Pooling::LastOf(token)] = pooler.poolings[..] { Some(token) } else { None },
            description: pooler.describe(),
            modules_folder: self.modules_folder.clone(),
        })
    }

    /// The kind of the model in `folders`, by its config and by the weights' headers if they are there yet. It refuses
    /// a config that no weights could make up for.
    pub fn kind_in(folders: &Folders, config: &ConfigFile) -> Result<ModelKind, LoadError> {
        let (mut config, _) = read_config(folders, config)?;
        families::describe(&config)?;
        check_quantization(&config)?;
        // What is wrong with the weights is told when the model is opened.
        if families::family_kind(&config) != Some(FamilyKind::Encoder)
            && folders.gguf.is_none()
            && let Ok(checkpoint) = Checkpoint::open(&folders.weights, WeightFiles::MODEL)
        {
            let adapter = folders.adapter.as_deref().and_then(|folder| Adapter::open(folder).ok());
            _ = follow_saved_head(&mut config, &checkpoint, adapter.as_ref());
        }
        families::describe(&config).map(|(_, spec)| ModelKind::of(&spec))
    }
}
