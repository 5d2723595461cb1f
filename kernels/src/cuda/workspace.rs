//! Device memory and staged values that operations keep from one call to the next.

use std::cell::{Cell, RefCell};

use super::device::Scratch;
use super::params::{Group, Joint, SparseRow, StateRun, Tile};
use super::queue::Ticket;
use crate::revision::Revision;
use crate::{Heads, Mask};

#[derive(Default)]
pub(super) struct AttentionWorkspace {
    pub(super) weights: Scratch,
    pub(super) values: Scratch,
    /// The outputs of both parts of a merged attention, and their softmaxes' states.
    pub(super) merged_values: Scratch,
    pub(super) merged_weights: Scratch,
    /// The queries for a cache of codes.
    pub(super) rotated: Scratch,
    pub(super) slots: Staged<*const u32>,
    /// For few queries, and for many.
    pub(super) tiles: Staged<[StagedTiles; 2]>,
    pub(super) sparse_rows: Staged<*const SparseRow>,
    pub(super) group_scores: Scratch,
    /// The newest launch that copies blocks: its ticket, its cache's address, and its pairs of source and target
    /// blocks.
    pub(super) copies: RefCell<Option<(Ticket, u64, Vec<u32>)>>,
}

/// Remembers what was uploaded for each batch in the next submission, so that it is done once for all the layers.
pub(super) struct Staged<T>(pub(super) RefCell<Vec<(Use, T)>>);

/// Each list, with its length.
#[derive(Clone, Copy)]
pub(super) struct StagedTiles {
    pub(super) tiles: (*const Tile, usize),
    pub(super) joints: (*const Joint, usize),
    /// Unless it is null, the kernel joins its own splits, and there are no joints.
    pub(super) arrivals: *mut u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Use {
    pub(super) submission: usize,
    pub(super) in_section: bool,
    pub(super) revision: Revision,
    /// The size of the cache that the batch was checked against.
    pub(super) blocks: usize,
    /// An attention's heads and mask.
    pub(super) reader: Option<(Heads, Mask)>,
}

impl<T> Default for Staged<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

#[derive(Default)]
pub(super) struct LoraWorkspace {
    pub(super) shrunk: Scratch,
    pub(super) addends: Scratch,
    /// The rows' groups by adapter that were last uploaded, so that it is done once for all the layers.
    pub(super) groups: Cell<Option<StagedGroups>>,
}

#[derive(Clone, Copy)]
pub(super) struct StagedGroups {
    /// The submission, whether it is in a section, the revision of the rows' adapters, and the most rows in a group.
    pub(super) key: (usize, bool, Revision, usize),
    pub(super) groups: (usize, *const Group),
    pub(super) order: *const u32,
}

#[derive(Default)]
pub(super) struct MoeWorkspace {
    /// These have an item or a row for each place.
    pub(super) experts: Scratch,
    pub(super) shares: Scratch,
    pub(super) order: Scratch,
    pub(super) inner: Scratch,
    pub(super) parts: Scratch,
    pub(super) groups: Scratch,
}

#[derive(Default)]
pub(super) struct QuantizedWorkspace {
    /// The sums of each part of a split-K matmul.
    pub(super) parts: Scratch,
    pub(super) expanded: Scratch,
    /// The inputs in the order of a column map.
    pub(super) mapped: Scratch,
    /// The inputs in FP8, and their rows' scales.
    pub(super) codes: Scratch,
    pub(super) scales: Scratch,
}

/// The state batch that was last uploaded, so that it is done once for all the layers.
#[derive(Default)]
pub(super) struct RecurrentWorkspace(pub(super) Cell<Option<StagedStates>>);

#[derive(Clone, Copy)]
pub(super) struct StagedStates {
    /// The submission, whether it is in a section, and the batch's revision.
    pub(super) key: (usize, bool, Revision),
    pub(super) runs: *const StateRun,
    pub(super) run_count: usize,
    pub(super) stores: *const u32,
}
