//! Where no up projection can absorb AWQ's scales, they are saved with the MLP's activation, whose output they divide.

use penstock_ops::Fusion;

use super::names::Names;
use crate::checkpoint::Checkpoint;
use crate::spec::{FeedForward, MatrixSlot, ModelSpec, Part, Role, View};

const ENDINGS: [&str; 2] = [".act.scales", ".gelu_impl.scales"];

/// Gives factors to each MLP whose activation was saved with scales.
pub(crate) fn follow_activation_scales(spec: &mut ModelSpec, checkpoint: &Checkpoint) {
    if !checkpoint.tensors.keys().any(|name| ENDINGS.iter().any(|ending| name.ends_with(ending))) {
        return;
    }
    let slots = spec.network.slots();
    // What is wrong with the names is told by the resolver.
    let Ok(names) = Names::find(spec, &Vec::from_iter(slots.parts()), checkpoint.name, &checkpoint.tensors) else {
        return;
    };
    for layer in &mut spec.network.main.layers {
        let FeedForward::Dense(dense) = &mut layer.feed_forward.body else { continue };
        let down = &dense.down.weights;
        let mlp = down.parts[0].name.rsplitn(3, '.').last().unwrap_or_default();
        let saved = ENDINGS.map(|ending| format!("{mlp}{ending}")).into_iter().find(|name| names.get(name).is_some());
        dense.factors = saved.map(|name| {
            let row = Part::new(name, [down.inputs()]).viewed(View::Reciprocal).viewed(View::Transposed);
            (MatrixSlot { parts: vec![row], fusion: Fusion::Stacked, role: Role::Factors }, down.inputs())
        });
    }
}
