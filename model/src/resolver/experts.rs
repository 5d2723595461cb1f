//! Quantizers work on linear layers, so they save each expert as a module even where the family stacks them.

use super::names::Names;
use crate::checkpoint::Checkpoint;
use crate::spec::{Alias, FeedForward, ModelSpec, Part};

const FIRST: &str = "experts.0.gate_proj.weight";

/// Makes the spec look for each expert's own projections, in the layers whose experts were saved apart.
pub(crate) fn follow_saved_experts(spec: &mut ModelSpec, checkpoint: &Checkpoint) {
    if !checkpoint.tensors.keys().any(|name| name.ends_with(FIRST)) {
        return;
    }
    let slots = spec.network.slots();
    // What is wrong with the names is told by the resolver.
    let Ok(names) = Names::find(spec, &Vec::from_iter(slots.parts()), checkpoint.name, &checkpoint.tensors) else {
        return;
    };
    for layer in &mut spec.network.main.layers {
        let FeedForward::Moe(moe) = &mut layer.feed_forward.body else { continue };
        let stacked = &moe.experts[0][0].parts[0];
        let module = stacked.whole_names().find_map(|name| name.strip_suffix("experts.gate_up_proj"));
        let is_apart = |module: &&str| {
            stacked.whole_names().all(|name| names.get(name).is_none())
                && names.get(&format!("{module}{FIRST}")).is_some()
        };
        let Some(module) = module.filter(is_apart).map(str::to_owned) else { continue };
        for (expert, [up, down]) in moe.experts.iter_mut().enumerate() {
            let parts = up.parts.iter_mut().chain(&mut down.parts);
            for (part, (projection, half)) in parts.zip([("gate_proj", 0), ("up_proj", 1), ("down_proj", 0)]) {
                let shape = part.viewed_shape();
                // An adapter still names the stack.
                let start = expert * part.shape[1] * part.shape[2] + half * shape[0] * shape[1];
                let alias = Alias { name: part.name.clone(), shape: part.shape.clone(), start };
                let own = Part::new(format!("{module}experts.{expert}.{projection}.weight"), shape);
                *part = Part { alias: (!part.is_transposed()).then_some(alias), ..own };
            }
        }
    }
}
