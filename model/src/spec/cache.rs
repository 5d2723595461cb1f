//! Which cache group each decoder layer belongs to.

use penstock_ops::Mask;
use penstock_protocol::AttentionType;

use super::Stack;

/// Every group has equally many layers, so that any block can serve any group.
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
        let reach_of = |mask: Mask| {
            if let Mask::Window(size) = mask { AttentionType::SlidingWindow(size) } else { AttentionType::Full }
        };
        Self::for_layers(
            &stack.layers.iter().map(|layer| reach_of(layer.attention.body.scores.mask)).collect::<Vec<_>>(),
        )
    }

    fn for_layers(reaches: &[AttentionType]) -> Self {
        let alike =
            |reach: AttentionType, among: &[AttentionType]| among.iter().filter(|&&other| other == reach).count();
        let counts: Vec<usize> = reaches.iter().map(|&reach| alike(reach, reaches)).collect();
        let divides_all = |size: &usize| counts.iter().all(|count| count % size == 0);
        let layers_per_block = (1..=reaches.len()).rfind(divides_all).unwrap_or(1);
        let (mut groups, mut places) = (Vec::new(), Vec::new());
        for (index, &reach) in reaches.iter().enumerate() {
            let layer = alike(reach, &reaches[..index]) % layers_per_block;
            if layer == 0 {
                groups.push(reach);
            }
            places.push(CacheSlot { group: groups.iter().rposition(|&group| group == reach).unwrap_or(0), layer });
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
}
