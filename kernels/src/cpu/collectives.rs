//! The tensor-parallel collectives (all-reduce and all-gather) between shards on one machine, through shared memory.
//!
//! They go in rounds. Each shard writes its slot, advances its round counter, and waits until all have. Rounds
//! alternate between two sets of slots, since a shard that begins a round knows that all have finished the round before
//! the last.

use std::cell::Cell;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;

use super::memory::{Buffer, CACHE_LINE};
use crate::{Error, Result};

/// Values that one shard gives in a round. They stay in the processor's cache until the others have read them.
const SLOT: usize = 32 * 1024;
/// Shards run the same work, so they arrive close together, unless they outnumber the cores.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_millis(2);

pub struct ShmCollectives {
    map: MmapRaw,
    rank: usize,
    ranks: usize,
    round: Cell<u64>,
}

impl ShmCollectives {
    /// `file` starts empty, and is given to each of `ranks` shards and to nothing else. They must then make the same
    /// calls in the same order.
    pub fn new(file: &File, rank: usize, ranks: usize) -> Result<Self> {
        assert!(rank < ranks, "there is no shard {rank} of {ranks}");
        let bytes = ranks * (CACHE_LINE + 2 * SLOT * size_of::<f32>());
        let map = file.set_len(bytes as u64).and_then(|()| MmapRaw::map_raw(file));
        Ok(Self { map: map.map_err(|source| Error::Memory { bytes, source })?, rank, ranks, round: Cell::new(0) })
    }

    /// The last round that `rank` has written.
    fn counter(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: the mapping starts with a cache line for each rank, which is only ever used as this atomic.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(rank * CACHE_LINE).cast()) }
    }

    /// Lets `give` fill this shard's slot, and then calls `take` with each shard's, in the order of their ranks.
    fn round(&self, give: impl FnOnce(&mut [f32]), mut take: impl FnMut(usize, &[f32])) {
        let round = self.round.get() + 1;
        self.round.set(round);
        let slots = self.map.as_mut_ptr().wrapping_add(self.ranks * CACHE_LINE).cast::<f32>();
        let slot = |rank: usize| slots.wrapping_add((round as usize % 2 * self.ranks + rank) * SLOT);
        // SAFETY: the slot is within the mapping. It was last read two rounds ago, and every shard has counted the
        // round since, which it does only after those reads.
        give(unsafe { std::slice::from_raw_parts_mut(slot(self.rank), SLOT) });
        self.counter(self.rank).store(round, Ordering::Release);
        for rank in 0..self.ranks {
            wait_until(|| self.counter(rank).load(Ordering::Acquire) >= round);
            // SAFETY: its shard has written it, and writes it again only once this one has counted the next round.
            take(rank, unsafe { std::slice::from_raw_parts(slot(rank), SLOT) });
        }
    }

    /// Each value becomes the sum of all shards' in the order of their ranks, so it is the same on all, in any batch.
    pub(super) fn all_reduce(&self, buffer: &mut Buffer) {
        for values in buffer.padded_rows_mut().chunks_mut(SLOT) {
            let values = Cell::from_mut(values).as_slice_of_cells();
            self.round(
                |slot| slot.iter_mut().zip(values).for_each(|(to, value)| *to = value.get()),
                |rank, slot| match rank {
                    0 => values.iter().zip(slot).for_each(|(sum, value)| sum.set(*value)),
                    _ => values.iter().zip(slot).for_each(|(sum, value)| sum.set(sum.get() + value)),
                },
            );
        }
    }

    pub(super) fn all_gather(&self, input: &Buffer, widths: &[usize], output: &mut Buffer) {
        assert!(widths.len() == self.ranks && widths[self.rank] == input.width(), "all_gather: the widths do not fit");
        output.reshape(input.rows(), widths.iter().sum());
        let widest = widths.iter().copied().max().unwrap_or(0);
        for row in 0..input.rows() {
            for start in (0..widest).step_by(SLOT) {
                let columns = |rank: usize| start.min(widths[rank])..widths[rank].min(start + SLOT);
                let own = &input.row(row)[columns(self.rank)];
                self.round(
                    |slot| slot[..own.len()].copy_from_slice(own),
                    |rank, slot| {
                        let to = &mut output.row_mut(row)[widths[..rank].iter().sum()..][columns(rank)];
                        to.copy_from_slice(&slot[..to.len()]);
                    },
                );
            }
        }
    }
}

/// It waits for ever for a shard that has died. The launcher then ends them all.
fn wait_until(done: impl Fn() -> bool) {
    let mut started = None;
    while !done() {
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => std::hint::spin_loop(),
            waited if waited < YIELD => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(100)),
        }
    }
}
