//! Lays the chosen columns of a quantized tensor out in even groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::scheme::Scheme;

/// In a column map, a held column that multiplies no input. Its code and scale are finite, but need not give zero.
pub const PADDING: u32 = u32::MAX;

/// The columns that a back end holds, and where each comes from.
pub(super) struct HeldColumns {
    pub(super) scheme: Scheme,
    pub(super) count: usize,
    /// The input of each column, unless they are the inputs in order.
    pub(super) map: Option<Arc<[u32]>>,
    pub(super) runs: Vec<Run>,
    /// The source's group for each of ours.
    pub(super) groups: Vec<usize>,
    pub(super) outer_groups: Vec<usize>,
}

/// Held columns that follow one another in the source too.
pub(super) struct Run {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) len: usize,
}

/// A column of the source and the input that it multiplies. Either may be [`PADDING`].
type Column = (u32, u32);

impl HeldColumns {
    /// `picks` has each input's column in the source, or [`PADDING`] for zeros. `group_of` has each column's group.
    pub(super) fn new(source: Scheme, picks: &[u32], group_of: Option<&[u32]>) -> Self {
        let mut picked: Vec<Column> = picks.iter().copied().zip(0..).filter(|it| it.0 != PADDING).collect();
        picked.sort_unstable();
        if picked.is_empty() {
            picked.push((0, PADDING));
        }
        let (scheme, columns, groups, outer_groups) = match source.has_super_blocks() {
            true => whole_super_blocks(source, &picked),
            false => regrouped(source, &picked, group_of),
        };
        let mut runs = Vec::<Run>::new();
        for (to, from) in columns.iter().enumerate().filter(|it| it.1.0 != PADDING).map(|(to, it)| (to, it.0 as usize))
        {
            match runs.last_mut() {
                Some(run) if (run.from + run.len, run.to + run.len) == (from, to) => run.len += 1,
                _ => runs.push(Run { from, to, len: 1 }),
            }
        }
        let in_order = columns.iter().map(|it| it.1).eq(0..picks.len() as u32);
        let map = (!in_order).then(|| columns.iter().map(|it| it.1).collect());
        Self { scheme, count: columns.len(), map, runs, groups, outer_groups }
    }
}

/// The scheme, the columns, and the source's groups and outer groups.
type Layout = (Scheme, Vec<Column>, Vec<usize>, Vec<usize>);

/// Keeps each super-block that has a picked column.
fn whole_super_blocks(scheme: Scheme, picked: &[Column]) -> Layout {
    const BLOCK: usize = Scheme::SUPER_BLOCK;
    let (mut columns, mut blocks) = (Vec::new(), Vec::new());
    for &(column, input) in picked {
        let (block, within) = (column as usize / BLOCK, column as usize % BLOCK);
        if blocks.last() != Some(&block) {
            blocks.push(block);
            columns.resize(blocks.len() * BLOCK, (PADDING, PADDING));
        }
        let held = &mut columns[(blocks.len() - 1) * BLOCK + within];
        assert_eq!(held.0, PADDING, "a K-quant's column is selected once at most");
        *held = (column, input);
    }
    let each = BLOCK / scheme.group;
    (scheme, columns, blocks.iter().flat_map(|block| block * each..(block + 1) * each).collect(), blocks)
}

/// Cuts each of the source's groups into groups of the one size that takes the least memory, and pads the last of each.
fn regrouped(source: Scheme, picked: &[Column], group_of: Option<&[u32]>) -> Layout {
    let mut members = BTreeMap::<usize, Vec<Column>>::new();
    for &column in picked {
        let at = column.0 as usize;
        members.entry(group_of.map_or(at / source.group, |groups| groups[at] as usize)).or_default().push(column);
    }
    let sizes = Vec::from_iter(members.values().map(Vec::len));
    let bits = |group: usize| {
        let (groups, last) = (sizes.iter().map(|size| size.div_ceil(group)).sum::<usize>(), sizes[sizes.len() - 1]);
        let columns = groups * group - (last.next_multiple_of(group) - last);
        columns * source.codes.bits() + groups * source.group_bits()
    };
    let largest = sizes.iter().fold(1, |largest, &size| size.max(largest)).div_ceil(Scheme::GRAIN);
    let group = (1..=largest).rev().map(|grains| grains * Scheme::GRAIN).min_by_key(|&group| bits(group));
    let scheme = Scheme { group: group.unwrap_or(Scheme::GRAIN), ..source };
    let (mut columns, mut groups) = (Vec::new(), Vec::new());
    for (from, members) in members {
        for members in members.chunks(scheme.group) {
            columns.resize(groups.len() * scheme.group, (PADDING, PADDING));
            columns.extend(members);
            groups.push(from);
        }
    }
    (scheme, columns, groups, vec![0; source.outer_groups(1)])
}
