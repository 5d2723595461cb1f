//! Which cache group each decoder layer belongs to.

use penstock_ops::Mask;
use penstock_protocol::AttentionType;

use super::Stack;

/// One layer's worth of padding is allowed for every so many layers.
const LAYERS_PER_PADDING: usize = 8;

/// Every block has room for equally many layers, so that any block can serve any group. The last group of a sliding
/// window may leave some of them unused.
pub struct CacheGroups {
    pub groups: Vec<AttentionType>,
    pub layers_per_block: usize,
    /// One for each layer.
    pub places: Vec<CacheSlot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot {
    pub group: usize,
    /// Among the layers of a block.
    pub layer: usize,
}

impl CacheGroups {
    pub fn of<M, V>(stack: &Stack<M, V>) -> Self {
        let type_of = |mask: Mask| {
            if let Mask::Window(size) = mask { AttentionType::SlidingWindow(size) } else { AttentionType::Full }
        };
        Self::for_layers(&stack.attentions().map(|attention| type_of(attention.scores.mask)).collect::<Vec<_>>())
    }

    fn for_layers(types: &[AttentionType]) -> Self {
        let count = |kind: AttentionType, among: &[AttentionType]| among.iter().filter(|&&other| other == kind).count();
        let distinct = types.iter().enumerate().filter(|&(index, &kind)| count(kind, &types[..index]) == 0);
        let counts = Vec::from_iter(distinct.map(|(_, &kind)| count(kind, types)));
        // Padding a full-attention group would waste memory for every token, and padding a window's only for a few.
        let fits = |&size: &usize| {
            let padding: usize = counts.iter().map(|count| count.next_multiple_of(size) - count).sum();
            count(AttentionType::Full, types).is_multiple_of(size) && padding <= types.len() / LAYERS_PER_PADDING
        };
        let largest = counts.iter().copied().max().unwrap_or(1);
        let layers_per_block = (1..=largest).rfind(fits).unwrap_or(1);
        let (mut groups, mut places) = (Vec::new(), Vec::new());
        for (index, &kind) in types.iter().enumerate() {
            let layer = count(kind, &types[..index]) % layers_per_block;
            if layer == 0 {
                groups.push(kind);
            }
            places.push(CacheSlot { group: groups.iter().rposition(|&group| group == kind).unwrap_or(0), layer });
        }
        Self { groups, layers_per_block, places }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_of_two_kinds_form_groups_of_one_size() {
        let (window, full) = (AttentionType::SlidingWindow(8), AttentionType::Full);
        let plan = CacheGroups::for_layers(&[window, window, full, window, window, full]);
        assert_eq!((plan.groups, plan.layers_per_block), (vec![window, full, window], 2));
        let places: Vec<_> = plan.places.iter().map(|place| (place.group, place.layer)).collect();
        assert_eq!(places, [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]);
    }

    #[test]
    fn window_groups_are_padded_so_that_gemma_3_has_few_groups() {
        for (layers, groups, layers_per_block) in [(26, 7, 4), (34, 7, 5), (48, 6, 8), (62, 13, 5)] {
            let kind = |layer| if layer % 6 == 0 { AttentionType::Full } else { AttentionType::SlidingWindow(1024) };
            let types = Vec::from_iter((1..=layers).map(kind));
            let plan = CacheGroups::for_layers(&types);
            assert_eq!((plan.groups.len(), plan.layers_per_block), (groups, layers_per_block), "{layers} layers");
            for (index, place) in plan.places.iter().enumerate() {
                assert!(plan.groups[place.group] == types[index] && !plan.places[..index].contains(place));
            }
        }
    }
}
