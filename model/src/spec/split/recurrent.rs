//! A recurrent layer is split by the heads of its scan or, if it has none, by the channels of its convolution.

use std::ops::Range;
use std::slice::from_ref;

use penstock_ops::{Heads, ScanHeads, ScanRule, SplitGroup};

use super::cut::{Rank, cut, split_inputs, split_outputs};
use crate::spec::recurrent::{Recurrent, Scanner};
use crate::spec::slots::{MatrixSlot, VectorSlot};

impl Recurrent<MatrixSlot, VectorSlot> {
    pub(super) fn max_shards(&self) -> usize {
        self.scanner.as_ref().map_or(self.convolution.channels, |scanner| scanner.scan.heads.value_heads)
    }

    /// The values of its state on all `shards` together. Shards that share a key head each convolve it.
    pub(crate) fn state_len_over(&self, shards: usize) -> usize {
        let repeated = self.scanner.as_ref().map_or(0, |scanner| {
            let ScanHeads { key_heads, key_dim, .. } = scanner.scan.heads;
            2 * shards.saturating_sub(key_heads) * key_dim
        });
        self.state_len() + repeated * self.convolution.history()
    }
}

pub(super) fn split_recurrent(own: &mut Recurrent<MatrixSlot, VectorSlot>, rank: Rank) {
    let (convolution, all) = (&mut own.convolution, own.output.weights.inputs());
    // The shard's channels of the convolution, and its inputs of the output projection.
    let (channels, mixed) = match &mut own.scanner {
        Some(scanner) => split_scanner(scanner, rank),
        None => (vec![rank.share(all)], rank.share(all)),
    };
    let gates = (convolution.channels..own.input.weights.outputs()).step_by(all).map(|start| moved(&mixed, start));
    split_outputs(&mut own.input, &Vec::from_iter(channels.iter().cloned().chain(gates)));
    split_inputs(&mut own.output, mixed, rank);
    let of_tap = |tap: usize| channels.iter().map(|range| moved(range, tap * convolution.channels)).collect::<Vec<_>>();
    convolution.weights.0 = cut(&convolution.weights.0, &Vec::from_iter((0..convolution.taps).flat_map(of_tap)));
    convolution.bias.iter_mut().for_each(|bias| bias.0 = cut(&bias.0, &channels));
    convolution.channels = channels.iter().map(Range::len).sum();
}

/// Returns the shard's queries, keys and values among the scan's inputs, and its values among the outputs.
fn split_scanner(
    Scanner { steps, scan, norm }: &mut Scanner<MatrixSlot, VectorSlot>,
    rank: Rank,
) -> (Vec<Range<usize>>, Range<usize>) {
    let all = scan.heads;
    let [heads, key_heads] = rank.heads(Heads::new(all.value_heads, all.key_heads, 1));
    let keys = key_heads.start * all.key_dim..key_heads.end * all.key_dim;
    let values = heads.start * all.value_dim..heads.end * all.value_dim;
    split_outputs(steps, &Vec::from_iter((0..scan.steps()).step_by(all.value_heads).map(|start| moved(&heads, start))));
    let skip = if let ScanRule::Mamba { skip, .. } = &mut scan.rule { Some(skip) } else { None };
    for vector in [&mut scan.a_log, &mut scan.dt_bias].into_iter().chain(skip) {
        vector.0 = cut(&vector.0, from_ref(&heads));
    }
    scan.heads = ScanHeads { key_heads: key_heads.len(), value_heads: heads.len(), ..all };

    norm.weight.0 = cut(&norm.weight.0, from_ref(&values));
    norm.first_gate = scan.heads.width();
    // A group is one value head, or all the value heads of one key head.
    let groups = all.values() / norm.group_size;
    norm.split = (rank.of > groups).then_some(SplitGroup { index: values.start / norm.group_size, of: groups });
    (vec![keys.clone(), moved(&keys, all.keys()), moved(&values, 2 * all.keys())], values)
}

fn moved(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
