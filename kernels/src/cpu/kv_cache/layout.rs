//! Where keys and values lie in the KV cache. Every size and place is in bytes.
//!
//! A block holds one *page* for each layer and KV head. A page's keys are stored as `[head_size, position]` and its
//! values as `[position, head_size]`, so both of attention's matmuls work on whole vectors. Blocks with neighbouring
//! numbers mostly belong to one sequence, so a *superblock* of them keeps each head's pages side by side.
//! A latent's page holds each key once, as `[position, head_size]`. Sparse attention reads scattered positions, so its
//! keys lie that way too, and a layer's pages are followed by its index keys. A page of codes or of pairs ends with
//! the scales of its keys, and then those of its values.

use half::bf16;

use super::element::{Float, Format};
use crate::cpu::simd::{Isa, MAX_LANES};
use crate::{BLOCK_TOKENS, Batch, CacheSlot, Heads, KvCacheShape, KvCodes};

/// The number of blocks in a superblock. Memory is allocated in whole superblocks.
const SUPERBLOCK: usize = 16;

/// What all layers of a cache have in common.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub(super) isa: Isa,
    pub(super) count: usize,
    pub(super) bytes: usize,
    /// Pages of several sizes cannot lie side by side, so a cache of them has superblocks of one block.
    pub(super) superblock: usize,
}

/// Where one layer's pages are.
#[derive(Clone, Copy)]
pub(crate) struct KvLayout {
    pub(crate) heads: Heads,
    pub(crate) format: Format,
    pub(crate) index_format: Float,
    page: Page,
    blocks: Blocks,
    /// The size of the pages that a block has before this layer's.
    offset: usize,
}

#[derive(Clone, Copy)]
struct Page {
    key_stride: usize,
    value_stride: usize,
    bytes: usize,
}

impl Page {
    fn of(format: Format, heads: Heads) -> Self {
        let multiple = if heads.index.is_some() { MAX_LANES } else { 1 + usize::from(format.has_pairs()) };
        let key_len = heads.head_dim.next_multiple_of(multiple);
        let (key_len, upright) = if heads.latent { (0, heads.head_dim) } else { (key_len, heads.value_dim) };
        let [key_stride, value_stride] = [key_len, upright.next_multiple_of(MAX_LANES)].map(|len| len * format.bytes());
        let scales = if format.has_scales() { 2 * KvCodes::SCALE_BYTES } else { 0 };
        Self { key_stride, value_stride, bytes: BLOCK_TOKENS * (key_stride + value_stride + scales) }
    }
}

fn layer_bytes(shape: &KvCacheShape, heads: Heads, isa: Isa) -> usize {
    let index_len = heads.index.map_or(0, |index| index.keys_per_block() * index.dim.next_multiple_of(MAX_LANES));
    heads.num_kv_heads * Page::of(Format::of(shape, heads, isa), heads).bytes
        + index_len * Float::of(shape.dtype).bytes()
}

impl Blocks {
    pub(super) fn of(shape: &KvCacheShape, isa: Isa) -> Self {
        let layers = || shape.groups.iter().flatten();
        let sizes = || layers().map(|&heads| Page::of(Format::of(shape, heads, isa), heads).bytes);
        let are_alike = sizes().min() == sizes().max() && layers().all(|heads| heads.index.is_none());
        let bytes = shape.block_size(|heads| layer_bytes(shape, heads, isa));
        Self { isa, count: shape.blocks, bytes, superblock: if are_alike { SUPERBLOCK } else { 1 } }
    }
}

impl KvLayout {
    pub(super) fn new(shape: &KvCacheShape, blocks: Blocks, slot: CacheSlot) -> Self {
        let (heads, offset) = (shape.heads(slot), shape.offset(slot, |heads| layer_bytes(shape, heads, blocks.isa)));
        let (format, index_format) = (Format::of(shape, heads, blocks.isa), Float::of(shape.dtype));
        Self { heads, format, index_format, page: Page::of(format, heads), blocks, offset }
    }

    /// The instruction set that the format was chosen for.
    pub(crate) fn isa(&self) -> Isa {
        self.blocks.isa
    }

    /// The size of a key in a page, which is none for a latent.
    pub(crate) fn key_stride(&self) -> usize {
        self.page.key_stride
    }

    /// The distance between two positions' values.
    pub(crate) fn value_stride(&self) -> usize {
        self.page.value_stride
    }

    pub(crate) fn values_start(&self) -> usize {
        BLOCK_TOKENS * self.page.key_stride
    }

    pub(crate) fn scales_start(&self) -> usize {
        self.values_start() + BLOCK_TOKENS * self.page.value_stride
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page.bytes
    }

    #[inline(always)]
    pub(crate) fn page_start(&self, block: usize, head: usize) -> usize {
        let Blocks { bytes, superblock, .. } = self.blocks;
        let within = block & (superblock - 1);
        (block - within) * bytes + (self.offset + head * self.page.bytes) * superblock + within * self.page.bytes
    }

    #[inline(always)]
    pub(crate) fn page<'a>(&self, pages: &'a [u8], block: usize, head: usize) -> &'a [u8] {
        &pages[self.page_start(block, head)..][..self.page.bytes]
    }

    /// The scales of the keys in a page that has scales, and those of its values.
    #[inline(always)]
    pub(crate) fn scales<'a>(&self, page: &'a [u8]) -> &'a [[bf16; BLOCK_TOKENS]; 2] {
        bytemuck::from_bytes(&page[self.scales_start()..])
    }

    pub(crate) fn check(&self, batch: &Batch, rows: usize) {
        assert_eq!(batch.rows(), rows, "the batch describes other rows than the buffer holds");
        assert!(batch.fits(self.blocks.count), "a block lies outside the cache");
    }
}
