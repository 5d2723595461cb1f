//! Which modules PEFT takes to be tied. It goes by transformers' config, and not by the tensors that were saved.

use crate::spec::ModelSpec;

/// transformers 5 sets `tie_word_embeddings` in every T5's config, even where the head has weights of its own.
pub(super) fn is_t5(spec: &ModelSpec) -> bool {
    spec.tied.first().is_some_and(|name| name == "shared.weight")
}

/// The names of the tied modules' weights, the input embedding's first. Without a tied head, nothing counts as tied.
pub(super) fn tied_modules(spec: &ModelSpec) -> Vec<&String> {
    let head = spec.network.head.tokens().map(|head| &head.weights.parts[0].name);
    match head.filter(|head| !spec.tied.contains(head)) {
        Some(_) if !is_t5(spec) => Vec::new(),
        own_head => spec.tied.iter().chain(own_head).collect(),
    }
}
