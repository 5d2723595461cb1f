//! An adapter's tensors, sorted by the model's tensor that each is for.

use std::collections::BTreeMap;

use penstock_protocol::LoadError;

use super::settings::{MERGE, Settings};
use crate::checkpoint::{StoredTensor, saved_empty};

/// Where PEFT's layers keep the module that they wrap.
const LAYERS: &[&str] = &["base_layer", "token_adapter", "modules_to_save", "original_module"];
/// What is saved along, and is used only by training or to undo a merge.
const FOR_TRAINING: &[&str] = &["lora_velora_embed", "lora_monteclora_sampler", "trainable_tokens_original"];

/// What an adapter has for one of the model's tensors.
#[derive(Default)]
pub(super) struct Saved {
    /// A trained or resized copy, which takes the base's place.
    pub(super) whole: Option<StoredTensor>,
    /// What a trained copy was made from. Modules that were tied to it still use it.
    pub(super) original: Option<StoredTensor>,
    /// Trained token rows. PEFT calls them a delta, but they replace the table's.
    pub(super) rows: Option<StoredTensor>,
    pub(super) a: Option<StoredTensor>,
    pub(super) b: Option<StoredTensor>,
    pub(super) b_bias: Option<StoredTensor>,
    /// DoRA's length for each output.
    pub(super) magnitude: Option<StoredTensor>,
    /// An embedding's factors are those of its transpose.
    pub(super) is_embedding: bool,
}

impl Saved {
    pub(super) fn has_lora(&self) -> bool {
        [&self.a, &self.b, &self.b_bias, &self.magnitude].iter().any(|it| it.is_some())
    }
}

pub(super) fn by_target(
    file: &str,
    tensors: impl Iterator<Item = (String, StoredTensor)>,
    settings: &Settings,
) -> Result<BTreeMap<String, Saved>, LoadError> {
    let mut all: BTreeMap<String, Saved> = BTreeMap::new();
    for (name, stored) in tensors {
        if stored.shape.contains(&0) {
            return Err(saved_empty(format!("in {file}, `{name:.200}` was saved empty, with no values")));
        }
        // A bare state dict has the adapter's name in its own.
        let pieces = name.trim_start_matches("base_model.model.").split('.').filter(|&piece| piece != "default");
        let pieces: Vec<&str> = pieces.filter(|piece| !LAYERS.contains(piece)).collect();
        let role = pieces.iter().position(|piece| piece.starts_with("lora_") || piece.starts_with("trainable_tokens_"));
        let (module, role) = pieces.split_at(role.unwrap_or(pieces.len()));
        // PEFT wraps the experts once for each of their two tensors, and the names tell only which wrapper is inside.
        let tensor = match (module, role) {
            (_, [role, ..]) if FOR_TRAINING.contains(role) => continue,
            (_, []) => "",
            ([.., "experts"], _) if settings.adapts_down() && !name.contains(".experts.base_layer.") => ".down_proj",
            ([.., "experts"], _) => ".gate_up_proj",
            _ => ".weight",
        };
        let saved = all.entry(module.join(".") + tensor).or_default();
        saved.is_embedding |= matches!(role, ["lora_embedding_A" | "lora_embedding_B", ..]);
        let place = match role {
            [] if name.contains(".original_module.") => &mut saved.original,
            [] => &mut saved.whole,
            ["trainable_tokens_delta", ..] => &mut saved.rows,
            ["lora_A", .., "weight"] | ["lora_A"] | ["lora_embedding_A", ..] => &mut saved.a,
            ["lora_B", .., "weight"] | ["lora_B"] | ["lora_embedding_B", ..] => &mut saved.b,
            ["lora_B", .., "bias"] => &mut saved.b_bias,
            ["lora_magnitude_vector", ..] => &mut saved.magnitude,
            _ => {
                let cause =
                    format!("in {file}, `{name:.200}` is of a kind of adapter that Penstock does not implement");
                return Err(LoadError::new(cause, MERGE));
            }
        };
        if place.replace(stored.clone()).is_some_and(|other| !other.has_values_of(&stored)) {
            return Err(LoadError::new(
                format!("{file} holds `{name:.200}` under another name too, with other values"),
                "Save one adapter by itself, with PEFT's `save_pretrained`.",
            ));
        }
    }
    Ok(all)
}

/// Refuses an adapter that lacks what its settings promise. `of_tower` is what it has for a vision tower.
pub(super) fn check_saved(
    file: &str,
    all: &BTreeMap<String, Saved>,
    of_tower: &BTreeMap<String, Saved>,
    settings: &Settings,
) -> Result<(), LoadError> {
    if settings.is_lora && !all.values().chain(of_tower.values()).any(Saved::has_lora) {
        return Err(saved_empty(format!("{file} was saved empty: it has no `lora_A` or `lora_B`")));
    }
    if (settings.trains_tokens() || !settings.is_lora) && all.values().all(|saved| saved.rows.is_none()) {
        return Err(saved_empty(format!("{file} was saved without its trained token rows (`trainable_tokens_delta`)")));
    }
    Ok(())
}
