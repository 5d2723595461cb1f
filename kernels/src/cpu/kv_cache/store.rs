//! The operation that applies RoPE and writes to the KV cache.

use super::element::{Float, Format, Integer};
use super::fixed::{self, Operand};
use super::layout::KvLayout;
use super::quantize::{quantize, rotate_by_hadamard};
use crate::cpu::memory::{Buffer, Shared};
use crate::cpu::simd::{MAX_LANES, Simd, prefetch_near, vectorized};
use crate::cpu::thread_pool::ThreadPool;
use crate::{BLOCK_TOKENS, Batch, Heads, KvCodes, MAX_LATENT_SIZE, Rope, RopeStyle};

pub(crate) struct Store<'a> {
    pub(crate) rope: Option<Rope<'a, Buffer>>,
    pub(crate) batch: &'a Batch,
    pub(crate) layout: KvLayout,
}

impl Store<'_> {
    pub(crate) fn run<S: Simd>(
        &self,
        s: S,
        pool: &ThreadPool,
        owners: &mut Vec<(usize, usize)>,
        projected: &mut Buffer,
        pages: &mut [u8],
    ) {
        let (layout, rows, width) = (self.layout, projected.rows(), projected.width());
        let heads = layout.heads;
        let (size, value_size) = (heads.head_dim, heads.stored_value_dim());
        layout.check(self.batch, rows);
        let keys = width.checked_sub(heads.kv_width()).filter(|queries| queries % size == 0);
        let keys = keys.expect("rope_store: the rows are not whole heads");
        self.rope.iter().for_each(|rope| check_angles(rope, rows, heads));

        let (projected, pages) = (projected.share(), Shared::new(pages));
        // Scattering a key misses the processor's cache every few values, so even a small step is worth several
        // threads.
        let tasks = pool.tasks_for(4 * rows * width);
        // A block goes to the thread that has the first of its rows.
        owners.clear();
        owners.extend(self.batch.block_runs().map(|(rows, block, _)| (block, rows.start * tasks / self.batch.rows())));
        owners.sort_unstable();
        owners.dedup_by_key(|owner| owner.0);
        pool.run(tasks, |task, scratch| {
            let spare = scratch.take(3 * MAX_LATENT_SIZE);
            vectorized!(s, {
                for (rows, block, first) in self.batch.block_runs() {
                    if owners.binary_search(&(block, task)).is_err() {
                        continue;
                    }
                    // SAFETY: a row has one block, and a block one task.
                    let parts =
                        |row| unsafe { projected.part(row, 0..width) }.split_at_mut(keys + heads.num_kv_heads * size);
                    if let Some(rope) = &self.rope {
                        for row in rows.clone() {
                            rotate_heads(parts(row).0, heads, rope, row);
                        }
                    }
                    // This goes page by page, because all pages of a block map to the same sets of the L1 cache.
                    for head in 0..heads.num_kv_heads {
                        // SAFETY: a block has one task.
                        let page = unsafe { pages.part(layout.page_start(block, head), layout.page_bytes()) };
                        for (row, offset) in rows.clone().zip(first..) {
                            let (rotated, values) = parts(row);
                            let key = &rotated[keys + head * size..][..size];
                            let value = &values[head * value_size..][..value_size];
                            // The next head is prefetched, since the hardware prefetcher does not follow so many rows
                            // at once.
                            for next in (size..2 * size).step_by(MAX_LANES) {
                                prefetch_near(key.as_ptr().wrapping_add(next).cast());
                                prefetch_near(value.as_ptr().wrapping_add(next).cast());
                            }
                            store(s, &layout, page, offset, [key, value], spare);
                        }
                    }
                }
            })
        });
    }
}

pub(crate) fn rotate_queries<S: Simd>(
    s: S,
    pool: &ThreadPool,
    queries: &mut Buffer,
    heads: Heads,
    rope: &Rope<Buffer>,
) {
    let (rows, width) = (queries.rows(), heads.num_heads * heads.head_dim);
    assert!(width <= queries.width(), "rope: the rows have fewer heads");
    check_angles(rope, rows, heads);
    let queries = queries.share();
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                rotate_heads(unsafe { queries.part(row, 0..width) }, heads, rope, row);
            }
        })
    });
}

fn check_angles(rope: &Rope<Buffer>, rows: usize, heads: Heads) {
    let fits = rope.angles.rows() == rows && heads.rope_start() + rope.angles.width() <= heads.head_dim;
    assert!(fits, "RoPE: the angles do not fit the rows");
}

#[inline(always)]
fn rotate_heads(all: &mut [f32], heads: Heads, rope: &Rope<Buffer>, row: usize) {
    for head in all.chunks_exact_mut(heads.head_dim) {
        rotate(&mut head[heads.rope_start()..], rope.angles.row(row), rope.style);
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32], style: RopeStyle) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turns = cosines.iter().zip(sines);
    match style {
        RopeStyle::Neox => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
        RopeStyle::GptJ => {
            for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}

/// Writes one position's key and value to a head's `page`.
#[inline(always)]
fn store<S: Simd>(
    s: S,
    layout: &KvLayout,
    page: &mut [u8],
    offset: usize,
    [key, value]: [&[f32]; 2],
    spare: &mut [f32],
) {
    let (heads, key_stride, value_stride) = (layout.heads, layout.key_stride(), layout.value_stride());
    let (keys, rest) = page.split_at_mut(layout.values_start());
    let (values, scales) = rest.split_at_mut(BLOCK_TOKENS * value_stride);
    let (own_key, rest) = spare.split_at_mut(MAX_LATENT_SIZE);
    let (own_value, rotated) = rest.split_at_mut(MAX_LATENT_SIZE);
    let own_scales = narrow(s, layout, [key, value], [&mut *own_key, &mut *own_value], rotated);
    for (which, scale) in own_scales.into_iter().flatten().enumerate() {
        let bytes = ((scale.to_bits() >> 16) as u16).to_ne_bytes();
        scales.as_chunks_mut::<{ KvCodes::SCALE_BYTES }>().0[which * BLOCK_TOKENS + offset] = bytes;
    }
    let (key, value) = (bytemuck::cast_slice::<f32, u8>(own_key), &bytemuck::cast_slice(own_value)[..value_stride]);
    if heads.latent {
        return values[offset * value_stride..][..value_stride].copy_from_slice(&key[..value_stride]);
    }
    match layout.format.bytes() << usize::from(layout.format.has_pairs()) {
        _ if heads.index.is_some() => keys[offset * key_stride..][..key_stride].copy_from_slice(&key[..key_stride]),
        1 => scatter::<1>(key, keys, offset),
        2 => scatter::<2>(key, keys, offset),
        _ => scatter::<4>(key, keys, offset),
    }
    let Format::Pairs(integer) = layout.format else {
        return values[offset * value_stride..][..value_stride].copy_from_slice(value);
    };
    // Whole pairs are rewritten, which takes a few vector instructions in place of a store for each number.
    let pairs = &mut values[offset / 2 * 2 * value_stride..][..2 * value_stride];
    macro_rules! fill_in {
        ($pair:ty, $number:ty) => {{
            let shift = (offset % 2) as u32 * <$number>::BITS;
            let numbers = bytemuck::cast_slice::<u8, $number>(value);
            for (pair, &number) in bytemuck::cast_slice_mut::<u8, $pair>(pairs).iter_mut().zip(numbers) {
                *pair = *pair & !(<$pair>::from(<$number>::MAX) << shift) | <$pair>::from(number) << shift;
            }
        }};
    }
    match integer {
        Integer::I16 => fill_in!(u32, u16),
        Integer::I8 => fill_in!(u16, u8),
    }
}

/// Writes a key and a value in the cache's format, each padded with zeros to whole vectors, and returns their scales.
#[inline(always)]
fn narrow<S: Simd>(
    s: S,
    layout: &KvLayout,
    [key, value]: [&[f32]; 2],
    [own_key, own_value]: [&mut [f32]; 2],
    rotated: &mut [f32],
) -> Option<[f32; 2]> {
    let (heads, format) = (layout.heads, layout.format);
    let [key_len, value_len] = [key.len().next_multiple_of(MAX_LANES), value.len().next_multiple_of(MAX_LANES)];
    if let Format::Pairs(Integer::I16) = format {
        let (own_key, own_value) = (&mut own_key[..key_len], &mut own_value[..value_len]);
        Float::F32.narrow(s, key, bytemuck::cast_slice_mut(own_key));
        Float::F32.narrow(s, value, bytemuck::cast_slice_mut(own_value));
        return Some([fixed::round(s, Operand::QueryOrKey, own_key), fixed::round(s, Operand::Value, own_value)]);
    }
    let own_key = &mut bytemuck::cast_slice_mut(own_key)[..key_len * format.bytes()];
    let own_value = &mut bytemuck::cast_slice_mut(own_value)[..value_len * format.bytes()];
    if let Format::Float(float) = format {
        float.narrow(s, key, own_key);
        float.narrow(s, value, own_value);
    }
    let codes = format.codes()?;
    let (first, rest) = key.split_at(heads.key_scale_start());
    let ((own_first, own_rest), rotated) = (own_key.split_at_mut(first.len()), &mut rotated[..rest.len()]);
    s.copy(rest, rotated);
    rotate_by_hadamard(s, rotated);
    let (value, own_value) = if heads.latent { (first, own_first) } else { (value, own_value) };
    Some([quantize(codes, rotated, own_rest), quantize(codes, value, own_value)])
}

/// Writes a key as a column of a page's `keys`, so many `BYTES` at a time.
#[inline(always)]
fn scatter<const BYTES: usize>(key: &[u8], keys: &mut [u8], offset: usize) {
    let rows = keys.as_chunks_mut::<BYTES>().0.as_chunks_mut::<BLOCK_TOKENS>().0;
    for (positions, lane) in rows.iter_mut().zip(key.as_chunks().0) {
        positions[offset] = *lane;
    }
}
