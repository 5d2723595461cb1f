//! The paged KV cache.

pub(super) mod element;
pub(super) mod fixed;
mod layout;
mod quantize;
mod store;

use self::layout::Blocks;
pub(crate) use self::layout::KvLayout;
pub(crate) use self::quantize::rotate_by_hadamard;
pub(crate) use self::store::{Store, rotate_queries};
use super::memory::{Region, Shared};
use super::simd::Isa;
use super::thread_pool::ThreadPool;
use crate::{CacheSlot, KvCacheShape, Result};

pub struct KvCache {
    pub(crate) pages: Region<u8>,
    /// For each group, those of its layers.
    layouts: Vec<Vec<KvLayout>>,
    blocks: Blocks,
}

impl KvCache {
    pub(crate) fn new(shape: KvCacheShape, isa: Isa) -> Result<Self> {
        assert!(shape.groups.iter().flatten().all(|heads| heads.are_served()), "no cache has the shape {shape:?}");
        let blocks @ Blocks { count, bytes, superblock, .. } = Blocks::of(&shape, isa);
        let pages = Region::new(count.div_ceil(superblock).saturating_mul(superblock * bytes))?;
        let of_group = |(group, layers): (usize, &Vec<_>)| {
            (0..layers.len()).map(|layer| KvLayout::new(&shape, blocks, CacheSlot { group, layer })).collect()
        };
        Ok(Self { pages, layouts: shape.groups.iter().enumerate().map(of_group).collect(), blocks })
    }

    pub(crate) fn layout(&self, slot: CacheSlot) -> KvLayout {
        self.layouts[slot.group][slot.layer]
    }

    pub(crate) fn copy_block(&mut self, pool: &ThreadPool, from: usize, to: usize) {
        let (first, Blocks { count, bytes, superblock, .. }) = (self.layout(CacheSlot::default()), self.blocks);
        assert!(from != to && from.max(to) < count, "cannot copy block {from} to block {to}");
        // A block is copied in its contiguous pieces.
        let len = if superblock == 1 { bytes } else { first.page_bytes() };
        let pages = Shared::new(&mut self.pages);
        pool.run_rows(bytes / len, len.div_ceil(size_of::<f32>()), |pieces| {
            for piece in pieces {
                // SAFETY: the blocks differ, and `run_rows` gives this piece of both to one task.
                let [from, to] = [from, to].map(|block| unsafe { pages.part(first.page_start(block, piece), len) });
                to.copy_from_slice(from);
            }
        });
    }
}
