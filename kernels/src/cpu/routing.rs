//! Chooses a row's top-k experts, and their weights, without sorting them all.

use super::math::{activate, exponentiate, max_of};
use super::memory::Scratch;
use super::simd::{Interleaved, Simd};
use crate::{Activation, ExpertGroups, Routing, Scoring};

/// One of a row's experts.
#[derive(Clone, Copy, Default)]
pub(super) struct Choice {
    pub(super) expert: u32,
    pub(super) weight: f32,
}

/// Fills `chosen`, which has `top_k` places, with the best expert first. Even logits that are not numbers give experts
/// that exist.
#[inline(always)]
pub(super) fn route<S: Simd>(
    s: S,
    logits: &[f32],
    routing: &Routing<Vec<f32>>,
    scratch: &mut Scratch,
    chosen: &mut [Choice],
) {
    let (count, padded) = (logits.len(), logits.len().next_multiple_of(S::LANES));
    let (scores, rest) = scratch.take(3 * padded).split_at_mut(padded);
    let (keys, spare) = rest.split_at_mut(padded);
    scores[..count].copy_from_slice(logits);
    scores[count..].fill(f32::NEG_INFINITY);
    keys.copy_from_slice(scores);
    match routing.scoring {
        Scoring::Softmax => {
            let total = s.splat(exponentiate(s, scores, max_of(s, keys)));
            for scores in scores.chunks_exact_mut(S::LANES) {
                s.write(scores, s.div(s.read(scores), total));
            }
        }
        Scoring::Sigmoid => {
            for scores in scores.chunks_exact_mut(S::LANES) {
                s.write(scores, activate(Interleaved::<S, 1>(s), Activation::Sigmoid, [s.read(scores)])[0]);
            }
        }
    }
    if !routing.chooses_by_logits() {
        keys[..count].copy_from_slice(&scores[..count]);
    }
    if let Some(bias) = &routing.choice_bias {
        for (keys, bias) in keys.chunks_exact_mut(S::LANES).zip(bias.chunks(S::LANES)) {
            s.write(keys, s.add(s.read(keys), s.read_padded(bias)));
        }
    }
    if let Some(groups) = routing.groups {
        close_groups(&mut keys[..count], groups, &mut spare[..groups.count]);
    }
    choose(s, keys, chosen);

    let sum: f32 = chosen.iter().map(|choice| scores[choice.expert as usize]).sum();
    let total = routing.normalize.map_or(1.0, |epsilon| sum + epsilon);
    for choice in chosen {
        let own_scale = routing.expert_scales.as_ref().map_or(1.0, |scales| scales[choice.expert as usize]);
        choice.weight = scores[choice.expert as usize] / total * routing.scale * own_scale;
    }
}

/// Lowers the keys of all groups but the best to minus infinity. `worth` has a place for each group.
#[inline(always)]
fn close_groups(keys: &mut [f32], ExpertGroups { count, kept }: ExpertGroups, worth: &mut [f32]) {
    let size = keys.len() / count;
    for (worth, keys) in worth.iter_mut().zip(keys.chunks_exact(size)) {
        let (mut first, mut second) = (f32::NEG_INFINITY, f32::NEG_INFINITY);
        for &key in keys {
            (first, second) = if key > first { (key, first) } else { (first, second.max(key)) };
        }
        *worth = first + second;
    }
    for (group, keys) in keys.chunks_exact_mut(size).enumerate() {
        let beats = |&(other, &it): &(usize, &f32)| it > worth[group] || it == worth[group] && other < group;
        if worth.iter().enumerate().filter(beats).count() >= kept {
            keys.fill(f32::NEG_INFINITY);
        }
    }
}

/// Finds the highest `keys`, which are padded to whole vectors with minus infinity. It keeps the best so far in order,
/// with their keys for weights, and skips each vector that has none to beat them.
#[inline(always)]
fn choose<S: Simd>(s: S, keys: &[f32], best: &mut [Choice]) {
    let last = best.len() - 1;
    for (index, vector) in keys.chunks_exact(S::LANES).enumerate() {
        if index * S::LANES > last && s.max_lanes(s.read(vector)) <= best[last].weight {
            continue;
        }
        for (expert, &key) in (index * S::LANES..).zip(vector) {
            if expert <= last || key > best[last].weight {
                let mut at = expert.min(last);
                while at > 0 && key > best[at - 1].weight {
                    best[at] = best[at - 1];
                    at -= 1;
                }
                best[at] = Choice { expert: expert as u32, weight: key };
            }
        }
    }
}
