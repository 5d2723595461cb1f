//! Saved tensors that a model has no use for, and that are left out without a warning.

use crate::config::Config;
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
    // Google's first T5 checkpoints have this weight, though cross-attention has no position bias.
    "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",
    // These fill no slot, and `hashes` reads them.
    "ple_embedding.layer_multipliers",
    "ple_embedding.ngram_heads_vocab_sizes",
    "ple_embedding.ngram_heads_offsets",
];

/// An encoder may be saved with these pretraining heads, which a pooling model does not run.
const SPARE_MODULES: &[&str] =
    &["pooler", "cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector", "decoder"];

/// Whether the tensor is of a module for multi-token prediction (MTP), which only drafts tokens. Qwen and Nemotron name
/// theirs, while DeepSeek and GLM save theirs as further layers.
pub(crate) fn is_for_drafts(config: &Config, name: &str) -> bool {
    let count = |field: &str| config.peek(field)?.as_u64();
    let is_further_layer = || {
        let index: u64 = name.split('.').skip_while(|&module| module != "layers").nth(1)?.parse().ok()?;
        let further = count("num_nextn_predict_layers").or(count("num_mtp_layers"))?;
        Some(index.checked_sub(count("num_hidden_layers")?)? < further)
    };
    name.split('.').any(|module| module == "mtp") || is_further_layer() == Some(true)
}

/// LED runs these only for the tokens of a `global_attention_mask`, and `generate` has none unless it is given one.
const GLOBAL_PROJECTIONS: &[&str] = &["query_global", "key_global", "value_global"];

pub(super) fn is_spare(spec: &ModelSpec, name: &str) -> bool {
    if name.split('.').any(|module| GLOBAL_PROJECTIONS.contains(&module)) {
        return true;
    }
    // A BART or T5 classifier runs its decoder, so a tensor that is left over there deserves a warning.
    let is_spare =
        |module: &str| SPARE_MODULES.contains(&module) && (module != "decoder" || spec.network.encoder.is_none());
    spec.network.head.pooler().is_some() && name.split('.').any(is_spare) || is_for_unshared_kv(spec, name)
}

/// Gemma 4 is published with key and value weights even in the layers that read another's keys and values.
fn is_for_unshared_kv(spec: &ModelSpec, name: &str) -> bool {
    let shares = |index: &str| spec.network.main.layers.get(index.parse::<usize>().ok()?)?.attention()?.kv_from;
    Vec::from_iter(name.split('.')).windows(3).any(
        |modules| matches!(*modules, [index, "self_attn", "k_proj" | "v_proj" | "k_norm"] if shares(index).is_some()),
    )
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

/// A tower's tensor by the name that a spec gives it, which begins with the tower's outermost module. Transformers 4 has
/// one more module within SigLIP's.
pub(super) fn name_in_tower(name: &str) -> Option<String> {
    let modules = Vec::from_iter(name.split('.').skip_while(|module| !TOWERS.contains(module)));
    (!modules.is_empty()).then(|| modules.join(".").replacen("vision_tower.vision_model.", "vision_tower.", 1))
}
