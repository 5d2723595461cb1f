//! Saved tensors that a model has no use for, and that are left out without a warning.

use crate::spec::ModelSpec;

/// Buffers that older versions of transformers saved, and that every version computes for itself.
pub(super) const SAVED_BUFFERS: &[&str] = &[
    "rotary_emb.inv_freq",
    "attn.bias",
    "attention.bias",
    "masked_bias",
    "embed_positions.weights",
    "coder.version",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
];

/// An encoder may be saved with these pretraining heads, which a pooling model does not run.
const SPARE_MODULES: &[&str] =
    &["pooler", "cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector", "decoder"];

pub(super) fn is_spare(spec: &ModelSpec, name: &str) -> bool {
    // A BART or T5 classifier runs its decoder, so a tensor that is left over there deserves a warning.
    let is_spare =
        |module: &str| SPARE_MODULES.contains(&module) && (module != "decoder" || spec.network.encoder.is_none());
    spec.network.head.pooler().is_some() && name.split('.').any(is_spare)
}

/// The modules of multimodal models that read images or audio.
const TOWERS: &[&str] = &[
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
];

/// Whether the tensor is of a part that no text passes through.
pub(super) fn is_in_tower(name: &str) -> bool {
    name.split('.').any(|module| TOWERS.contains(&module))
}
