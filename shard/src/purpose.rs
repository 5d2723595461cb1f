//! Whether an encoder classifies or embeds. Its config says what class it was saved from, and the files beside it may
//! know better.

use std::path::PathBuf;

use penstock_protocol::{Folders, LoadError};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::families::heads::{CLASSIFIER, ENCODER, is_saved_as, labels, own_class};
use crate::families::{self, Sides};
use crate::resolver::Adapter;
use crate::spec::{Head, Stage};
use crate::{Model, Modules};

/// What a model that has only an encoder gives for a passage.
#[derive(Clone, Debug)]
pub struct Output {
    /// Whether it is a logit for each label, and not an embedding.
    pub classifies: bool,
    pub len: usize,
    pub is_normalized: bool,
    pub pools_prompt: bool,
    /// How it is made, in words.
    pub recipe: String,
    /// Where sentence-transformers keeps its settings, if that library saved the model.
    pub modules_folder: Option<PathBuf>,
}

/// A model's config, with the class that its adapter and its modules make of it, and those modules.
pub(crate) fn read_config(folders: &Folders) -> Result<(Config, Option<Modules>), LoadError> {
    let mut config = Config::read(&folders.config.join("config.json"))?;
    let sides = families::sides(&config);
    // What is wrong with that file is told when the adapter is opened.
    let adapter = folders.adapter.as_ref().and_then(|folder| Config::read(&folder.join("adapter_config.json")).ok());
    let trained = match adapter.filter(|_| sides == Sides::Encoder).map(|it| it.text("task_type", "")).as_deref() {
        Some("SEQ_CLS") => Some(CLASSIFIER),
        Some("TOKEN_CLS") => Some("ForTokenClassification"),
        Some("QUESTION_ANS") => Some("ForQuestionAnswering"),
        Some("FEATURE_EXTRACTION") => Some(ENCODER),
        _ => None,
    };
    // An adapter with a head was trained on its base's encoder alone, whatever modules follow that.
    let is_replaced = |modules: &Modules| {
        modules.embed()
            && trained.is_some_and(|it| it != ENCODER)
            && folders.adapter.as_deref() != Some(modules.folder())
    };
    let modules = if sides == Sides::Decoder { None } else { Modules::of(folders)?.filter(|it| !is_replaced(it)) };
    let class = if modules.as_ref().is_some_and(Modules::embed) { Some(ENCODER) } else { trained };
    class.into_iter().for_each(|class| config.set("architectures", [class]));
    Ok((config, modules))
}

/// Makes a classifier of an encoder whose weights have one. A `state_dict` or an adapter is often saved beside the base
/// model's config, which knows nothing of the head. If the config has changed, it returns what should be logged of that.
pub(crate) fn follow_saved_head(
    config: &mut Config,
    checkpoint: &Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<Option<Vec<String>>, LoadError> {
    if families::sides(config) != Sides::Encoder || is_saved_as(config, ENCODER) {
        return Ok(None);
    }
    let is_last = |name: &str| {
        let name = format!(".{name}");
        name.ends_with(".classifier.weight") || name.ends_with(".classifier.out_proj.weight")
    };
    let trained = adapter.and_then(|adapter| adapter.copies().find(|(name, _)| is_last(name)));
    let saved = trained.or_else(|| checkpoint.tensors.iter().find(|(name, _)| is_last(name)));
    let Some(&[rows, _]) = saved.map(|(_, stored)| &stored.shape[..]) else { return Ok(None) };
    let is_inferred = !is_saved_as(config, CLASSIFIER);
    if let Some(class) = own_class(config).filter(|_| is_inferred) {
        return Err(LoadError::new(
            format!(
                "the weights have a classifier, but config.json's `architectures` names {class:.80?}, which is no class \
                 of transformers, so what that classifier reads is not known"
            ),
            format!(
                "If the class computes what transformers' `…{CLASSIFIER}` does, name that one in `architectures`. \
                 Otherwise train the head in that class, or save the encoder without it, to embed."
            ),
        ));
    }
    if trained.is_some() || labels(config).is_none() {
        config.set("id2label", ());
        config.set("num_labels", rows);
    }
    config.set("architectures", [CLASSIFIER]);
    let note =
        format!("the weights have a classifier that config.json does not name, so it is read as a `…{CLASSIFIER}`");
    Ok(Some(is_inferred.then_some(note).into_iter().collect()))
}

impl Model {
    /// Nothing for a model that generates.
    pub fn output(&self) -> Option<Output> {
        let head = &self.spec.network.head;
        head.readout().map(|readout| Output {
            classifies: matches!(head, Head::Labels(_)),
            len: readout.widths(self.spec.width()).last().unwrap_or_default(),
            is_normalized: matches!(readout.stages.last(), Some(Stage::Normalize)),
            pools_prompt: self.pools_prompt,
            recipe: readout.describe(),
            modules_folder: self.modules_folder.clone(),
        })
    }

    /// Whether the config is that of a model which has only an encoder.
    pub fn only_encodes(folders: &Folders) -> Result<bool, LoadError> {
        families::describe(&read_config(folders)?.0).map(|(_, spec)| spec.network.head.readout().is_some())
    }
}
