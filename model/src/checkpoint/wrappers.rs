//! The names that a trainer's wrappers put among a model's own.

use std::collections::{BTreeMap, BTreeSet};

use penstock_protocol::LoadError;

use super::StoredTensor;

/// The attribute in which each keeps the module that it wraps.
const WRAPPERS: &[&str] = &[
    // DataParallel, DDP and DeepSpeed.
    "module",
    // torch.compile.
    "_orig_mod",
    // Activation checkpointing and offloading.
    "_checkpoint_wrapped_module",
    // FSDP, and the flattening wrapper of its FairScale and XLA versions.
    "_fsdp_wrapped_module",
    "_fpw_module",
    // XLA's FSDPv2.
    "_orig_module",
    // Lightning and Fabric.
    "_forward_module",
    "_original_module",
    // Opacus.
    "_module",
];

/// The tensors of `file` under their names without wrappers, and the wrappers that there were.
pub(super) fn strip(
    file: &str,
    tensors: BTreeMap<String, StoredTensor>,
) -> Result<(BTreeMap<String, StoredTensor>, BTreeSet<String>), LoadError> {
    let mut stripped: BTreeMap<String, StoredTensor> = BTreeMap::new();
    let mut found = BTreeSet::new();
    for (name, stored) in tensors {
        let (wrappers, own): (Vec<&str>, Vec<&str>) = name.split('.').partition(|piece| WRAPPERS.contains(piece));
        found.extend(wrappers.into_iter().map(str::to_owned));
        let own = own.join(".");
        if stripped.get(&own).is_some_and(|other| !other.has_values_of(&stored)) {
            return Err(LoadError::new(
                format!("{file} holds `{own:.200}` more than once, with other values, under the wrappers {found:?}"),
                "Save the model to be served by itself, with `save_pretrained`.",
            ));
        }
        stripped.insert(own, stored);
    }
    Ok((stripped, found))
}
