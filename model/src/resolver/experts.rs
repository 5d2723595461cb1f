//! Quantizers work on linear layers, so they save each expert as a module with Llama's names, even where the family
//! stacks its experts or calls their projections otherwise.

use super::names::Names;
use crate::checkpoint::Checkpoint;
use crate::spec::{Alias, FeedForward, MatrixSlot, ModelSpec, Moe, Part, VectorSlot};

const FIRST: &str = "experts.0.gate_proj.weight";
/// Each projection, and which half of its stacked matrix it is.
const PROJECTIONS: [(&str, usize); 3] = [("gate_proj", 0), ("up_proj", 1), ("down_proj", 0)];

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
        let [gate, _] = &moe.experts[0][0].parts[..] else { continue };
        let expected = || [&gate.name].into_iter().chain(gate.alias.iter().map(|alias| &alias.name));
        if expected().any(|name| names.get(name).is_some()) {
            continue;
        }
        let module = expected()
            .filter_map(|name| Some(name[..name.rfind("experts.")?].to_owned()))
            .find(|module| names.get(&format!("{module}{FIRST}")).is_some());
        if let Some(module) = module {
            take_apart(moe, &module);
        }
    }
}

fn take_apart(moe: &mut Moe<MatrixSlot, VectorSlot>, module: &str) {
    let mut biases = [Vec::new(), Vec::new()];
    for (expert, [up, down]) in moe.experts.iter_mut().enumerate() {
        for (part, (projection, half)) in up.parts.iter_mut().chain(&mut down.parts).zip(PROJECTIONS) {
            let (own, shape) = (format!("{module}experts.{expert}.{projection}"), part.viewed_shape());
            biases[usize::from(projection == "down_proj")].push(Part::new(format!("{own}.bias"), [shape[0]]));
            // An adapter still names the stack.
            let alias = match part.shape[..] {
                [_, rows, columns] => (!part.is_transposed()).then(|| {
                    let start = expert * rows * columns + half * shape[0] * shape[1];
                    Alias { name: part.name.clone(), shape: part.shape.clone(), start }
                }),
                _ => part.alias.take(),
            };
            *part = Part { alias, ..Part::new(format!("{own}.weight"), shape) };
        }
    }
    for (stacked, own) in moe.biases.iter_mut().zip(biases) {
        *stacked = stacked.is_some().then_some(VectorSlot(own));
    }
}
