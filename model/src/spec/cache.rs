//! Where in the KV cache each layer's keys and values are.

use std::cmp::Reverse;

use penstock_ops::{CacheSlot, Heads, Mask};
use penstock_protocol::AttentionType;

use super::{Layer, Stack};

/// The sliding windows may be padded by this part of what the layers hold, if that makes the groups fewer.
const PADDING_DIVISOR: usize = 8;
/// A model without attention has one small layer in its cache, since the prefix cache is made of blocks.
const PLACEHOLDER: Heads =
    Heads { num_heads: 1, num_kv_heads: 1, head_dim: 16, value_dim: 16, latent: false, index: None };

/// A *cache group* is some layers that reach equally far back and share a block table. Any block can serve any group,
/// so a group of wide layers has fewer of them, and the last group of a sliding window may leave some room unused.
#[derive(Clone)]
pub struct CacheGroups {
    /// The groups of self-attention.
    pub groups: Vec<AttentionType>,
    /// The number of cross-attention's groups, which come after those.
    pub source_groups: usize,
    /// For each layer, where its self-attention reads. Layers that share their keys and values have one slot.
    pub own: Vec<Option<CacheSlot>>,
    /// For each layer, where its cross-attention reads, or where its side keys are.
    pub cross: Vec<Option<CacheSlot>>,
}

/// What a layer stores for each position.
#[derive(Clone, Copy)]
struct Stored {
    /// It is `None` for cross-attention.
    kind: Option<AttentionType>,
    width: usize,
}

/// Layers, put in their order into groups of one capacity.
struct Packing {
    /// The kind of each group, and the width of all its layers together.
    groups: Vec<Stored>,
    slots: Vec<CacheSlot>,
}

impl Packing {
    fn new(layers: &[Stored], capacity: usize) -> Self {
        let (mut groups, mut counts, mut slots) = (Vec::<Stored>::new(), Vec::new(), Vec::new());
        for layer in layers {
            let newest = groups.iter().rposition(|group| group.kind == layer.kind);
            let group = newest.filter(|&group| groups[group].width + layer.width <= capacity).unwrap_or_else(|| {
                groups.push(Stored { width: 0, ..*layer });
                counts.push(0);
                groups.len() - 1
            });
            slots.push(CacheSlot { group, layer: counts[group] });
            groups[group].width += layer.width;
            counts[group] += 1;
        }
        Self { groups, slots }
    }

    /// Padding full attention would waste memory for every token, and padding a window only for a few.
    fn best(layers: &[Stored]) -> Self {
        let widest = layers.iter().map(|layer| layer.width).max().unwrap_or(0);
        let allowed = layers.iter().map(|layer| layer.width).sum::<usize>() / PADDING_DIVISOR;
        let cost = |&capacity: &usize| {
            let (mut growing, mut bounded) = (0, 0);
            for Stored { kind, width } in Self::new(layers, capacity).groups {
                let is_window = matches!(kind, Some(AttentionType::SlidingWindow(_)));
                *(if is_window { &mut bounded } else { &mut growing }) += capacity - width;
            }
            (growing, allowed.max(bounded), Reverse(capacity))
        };
        let with_earlier = |(index, layer): (usize, &Stored)| {
            layers[..=index].iter().filter(|other| other.kind == layer.kind).map(|other| other.width).sum::<usize>()
        };
        let capacities = layers.iter().enumerate().map(with_earlier).map(|capacity| capacity.max(widest));
        Self::new(layers, capacities.min_by_key(cost).unwrap_or(0))
    }
}

impl CacheGroups {
    /// The groups of a paged cache. Shards must agree on them, so `stack` is a whole one.
    pub(crate) fn of<M, V>(stack: &Stack<M, V>) -> Self {
        let stored = |kind, heads: Heads| Stored { kind, width: heads.kv_width() };
        let own = (0..stack.layers.len())
            .filter_map(|index| Some(stored(Some(reach(stack, index)), stored_heads(&stack.layers[index])?)));
        let mut layers = Vec::from_iter(own);
        layers.extend(stack.layers.iter().filter_map(cross_heads).map(|heads| stored(None, heads)));
        let Packing { groups: all, slots } = Packing::best(&layers);
        let mut groups = Vec::from_iter(all.iter().filter_map(|group| group.kind));
        let (source_groups, mut slots) = (all.len() - groups.len(), slots.into_iter());
        if all.is_empty() {
            groups.push(AttentionType::Full);
        }
        let own = own_slots(stack, |_, _| slots.next());
        let cross = stack.layers.iter().map(|layer| cross_heads(layer).and_then(|_| slots.next())).collect();
        Self { groups, source_groups, own, cross }
    }

    /// One group for texts that are computed whole. Nothing is decoded after them, so a layer overwrites the keys and
    /// values of the last one with such heads, unless a later layer shares those.
    pub fn scratch<M, V>(stack: &Stack<M, V>) -> Self {
        let mut taken = Vec::new();
        // Side keys are read together with a layer's own, so they overwrite only each other.
        let mut slot = |heads: Heads, is_side: bool, is_kept: bool| {
            let layer =
                taken.iter().position(|&other| other == Some((heads, is_side)) && !is_kept).unwrap_or_else(|| {
                    taken.push((!is_kept).then_some((heads, is_side)));
                    taken.len() - 1
                });
            CacheSlot { group: 0, layer }
        };
        let own = own_slots(stack, |index, heads| {
            Some(slot(heads, false, stack.attentions().any(|attention| attention.kv_from == Some(index))))
        });
        let cross =
            stack.layers.iter().map(|layer| Some(slot(cross_heads(layer)?, layer.side_keys().is_some(), false)));
        let cross = cross.collect();
        Self { groups: vec![AttentionType::Full], source_groups: 0, own, cross }
    }

    /// The heads of each group's layers, in the `stack` that the groups were made for or in a shard's part of it.
    pub fn heads<M, V>(&self, stack: &Stack<M, V>) -> Vec<Vec<Heads>> {
        let mut groups = vec![Vec::new(); self.groups.len() + self.source_groups];
        let own = stack.layers.iter().map(stored_heads).zip(&self.own);
        let all = own.chain(stack.layers.iter().map(cross_heads).zip(&self.cross));
        for (heads, slot) in all.filter_map(|(heads, slot)| heads.zip(*slot)) {
            if slot.layer == groups[slot.group].len() {
                groups[slot.group].push(heads);
            }
        }
        if groups[0].is_empty() {
            groups[0].push(PLACEHOLDER);
        }
        groups
    }
}

fn stored_heads<M, V>(layer: &Layer<M, V>) -> Option<Heads> {
    layer.attention().filter(|attention| attention.kv_from.is_none()).map(|attention| attention.heads())
}

fn cross_heads<M, V>(layer: &Layer<M, V>) -> Option<Heads> {
    layer.other_scores().map(|scores| scores.heads)
}

/// Gives each layer that stores keys the `next` slot for its index and heads, and each that shares them that one's.
fn own_slots<M, V>(
    stack: &Stack<M, V>,
    mut next: impl FnMut(usize, Heads) -> Option<CacheSlot>,
) -> Vec<Option<CacheSlot>> {
    let mut slots: Vec<Option<CacheSlot>> = Vec::new();
    for (index, layer) in stack.layers.iter().enumerate() {
        let slot = layer.attention().and_then(|attention| match attention.kv_from {
            Some(earlier) => slots[earlier],
            None => next(index, attention.heads()),
        });
        slots.push(slot);
    }
    slots
}

/// How far back the keys of the layer `index` are read, by it and by the layers that share them.
fn reach<M, V>(stack: &Stack<M, V>, index: usize) -> AttentionType {
    let sharing = stack.attentions().filter(|attention| attention.kv_from == Some(index));
    let mut readers = stack.layers[index].attention().into_iter().chain(sharing);
    let window = readers.try_fold(0, |widest, reader| match reader.scores.mask {
        // A chunk lies within a window of its size.
        Mask::Window(size) | Mask::Chunked(size) => Some(size.max(widest)),
        Mask::Full | Mask::Causal | Mask::Band { .. } => None,
    });
    window.map_or(AttentionType::Full, AttentionType::SlidingWindow)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Option<AttentionType> = Some(AttentionType::SlidingWindow(1024));
    const FULL: Option<AttentionType> = Some(AttentionType::Full);

    /// One layer in `period` has full attention.
    fn layers(count: usize, period: usize, [window_width, full_width]: [usize; 2]) -> Vec<Stored> {
        let layer = |number| match number % period {
            0 => Stored { kind: FULL, width: full_width },
            _ => Stored { kind: WINDOW, width: window_width },
        };
        (1..=count).map(layer).collect()
    }

    /// The number of groups and the width of a block, which every group but a window's must fill.
    fn pack(layers: &[Stored]) -> (usize, usize) {
        let Packing { groups, slots } = Packing::best(layers);
        let capacity = groups.iter().map(|group| group.width).max().unwrap();
        assert!(groups.iter().all(|group| group.kind == WINDOW || group.width == capacity));
        for (index, slot) in slots.iter().enumerate() {
            assert!(groups[slot.group].kind == layers[index].kind && !slots[..index].contains(slot));
        }
        (groups.len(), capacity)
    }

    #[test]
    fn layers_of_two_kinds_form_groups_of_one_size() {
        let Packing { groups, slots } = Packing::best(&layers(6, 3, [1, 1]));
        assert_eq!(Vec::from_iter(groups.iter().map(|group| group.kind)), [WINDOW, FULL, WINDOW]);
        let slots: Vec<_> = slots.iter().map(|slot| (slot.group, slot.layer)).collect();
        assert_eq!(slots, [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]);
    }

    #[test]
    fn window_groups_are_padded_so_that_gemma_3_has_few_groups() {
        assert_eq!([26, 34, 48, 62].map(|count| pack(&layers(count, 6, [1, 1]))), [(7, 4), (7, 5), (6, 8), (13, 5)]);
    }

    #[test]
    fn no_waste_grows_with_the_context_in_any_size_of_gemma_4() {
        let sizes = [layers(15, 5, [1, 2]), layers(24, 6, [2, 4]), layers(30, 6, [8, 4]), layers(60, 6, [16, 8])];
        assert_eq!(sizes.map(|layers| pack(&layers)), [(3, 6), (7, 8), (14, 20), (11, 80)]);
    }

    #[test]
    fn cross_attention_takes_as_many_groups_as_its_layers_fill() {
        let with_cross = |own: Vec<Stored>| [vec![Stored { kind: None, width: 1 }; own.len()], own].concat();
        assert_eq!(pack(&with_cross(layers(6, 1, [1, 1]))), (2, 6));
        assert_eq!(pack(&with_cross(layers(26, 2, [1, 1]))), (4, 13));
    }
}
