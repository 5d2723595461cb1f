//! The gated delta rule and Mamba-2's scan, token by token.
//!
//! The columns of a head's state do not depend on each other, so the state is cut into *strips* of two vectors'
//! columns, each `[key_dim, columns]`. A strip stays in the L1 cache through a block of tokens. One sweep over it does
//! all of a token's work: it decays and updates the strip, reads it with the query, and reads it with the next token's
//! key. In decoding, the sweep goes straight from slot to slot.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::state_cache::{SharedStates, StateCache};
use crate::cpu::memory::{Buffer, CACHE_LINE, SharedRows};
use crate::cpu::simd::{Interleaved, Simd, prefetch_far, prefetch_values, vectorized};
use crate::cpu::thread_pool::{ThreadPool, share};
use crate::{Scan, ScanHeads, ScanRule, StateSpan, States};

/// The vectors in a row of a strip. With 128 keys, a strip takes at most 16 KiB.
const VECTORS: usize = 2;
/// The tokens of a block. Their queries and keys share the L1 cache with a strip.
const BLOCK: usize = 16;

type Row<S> = [<S as Simd>::V; VECTORS];

pub(crate) fn scan<S: Simd>(
    s: S,
    pool: &ThreadPool,
    input: &Buffer,
    steps: &Buffer,
    scan: &Scan<Vec<f32>>,
    states: States<StateCache>,
    output: &mut Buffer,
) {
    let (rows, heads) = (input.rows(), scan.heads);
    let fits = input.width() == heads.width() && (steps.rows(), steps.width()) == (rows, scan.steps());
    assert!(fits && heads.value_heads.is_multiple_of(heads.key_heads), "scan: the operands do not fit");
    let states = SharedStates::new(states, rows, heads.state_len());
    output.reshape(rows, heads.values());
    let (spans, job) = (states.batch.spans(), Job { input, steps, scan, states, output: output.share() });
    // A head is shared among tasks only if there are too few heads, since each task prepares its queries and keys.
    let strips = heads.value_dim.div_ceil(VECTORS * S::LANES);
    let parts = (2 * pool.threads()).div_ceil(heads.value_heads).min(strips);
    // Neighbouring tasks are of different spans, so that each thread starts with an equal share of the long ones.
    pool.run(heads.value_heads * parts * spans.len(), |task, scratch| {
        let (span, part) = (&spans[task % spans.len()], task / spans.len());
        let (head, strips) = (part / parts, share(strips, parts, part % parts));
        let padded = strips.len() * VECTORS * S::LANES;
        let scratch = scratch.take(heads.key_dim * padded + BLOCK * (padded + 2 * heads.key_dim));
        // SAFETY: each task has another span, another head or other strips.
        unsafe {
            match scan.rule {
                ScanRule::Delta => vectorized!(s, job.run::<S, true>(s, span, head, strips, scratch)),
                ScanRule::Mamba { .. } => vectorized!(s, job.run::<S, false>(s, span, head, strips, scratch)),
            }
        }
    });
}

struct Job<'a> {
    input: &'a Buffer,
    steps: &'a Buffer,
    scan: &'a Scan<Vec<f32>>,
    states: SharedStates<'a>,
    output: SharedRows<'a>,
}

/// What a task needs of a block's tokens, close together. Rows of the input are so far apart that they would evict
/// each other from the L1 cache.
struct Block<'a> {
    /// Each token's query and then its key.
    probes: &'a mut [f32],
    /// Each token's values, padded with zeros to whole strips.
    values: &'a mut [f32],
    decays: [f32; BLOCK],
    /// The factor on what each token writes: beta, or the time step.
    strengths: [f32; BLOCK],
}

impl Job<'_> {
    /// # Safety
    /// Nothing else runs for this `span`, this `head` and any of these `strips`.
    #[inline(always)]
    unsafe fn run<S: Simd, const DELTA: bool>(
        &self,
        s: S,
        span: &StateSpan,
        head: usize,
        strips: Range<usize>,
        scratch: &mut [f32],
    ) {
        let (ScanHeads { key_dim, value_dim, .. }, wide) = (self.scan.heads, Interleaved::<S, VECTORS>(s));
        let (width, stores) = (VECTORS * S::LANES, self.states.batch.stores());
        let (padded, columns) = (strips.len() * width, strips.start * width..value_dim.min(strips.end * width));
        let (held, rest) = scratch.split_at_mut(key_dim * padded);
        let (values, probes) = rest.split_at_mut(BLOCK * padded);
        let mut block = Block { probes, values, decays: [0.0; BLOCK], strengths: [0.0; BLOCK] };
        let skip = if let ScanRule::Mamba { skip, .. } = &self.scan.rule { skip[head] } else { 0.0 };
        for first in span.rows.clone().step_by(BLOCK) {
            let rows = first..span.rows.end.min(first + BLOCK);
            self.prepare(s, rows.clone(), span.rows.end, head, &columns, &mut block);
            let slot_before = if first == span.rows.start { span.from } else { stores[first - 1] };
            for (index, held) in held.chunks_exact_mut(key_dim * width).enumerate() {
                let start = head * value_dim + columns.start + index * width;
                let own = width.min(columns.len() - index * width);
                let in_slot = |slot: u32| self.states.part(slot, start * key_dim, own * key_dim);
                // A head's last strip may be narrow. A slot has it without padding, so it is swept in the scratch.
                let is_whole = own == width;
                if first == span.rows.start && !(is_whole && span.from.is_some()) {
                    held.fill(0.0);
                    // SAFETY: a batch lets no other span store to this slot.
                    span.from
                        .inspect(|&slot| unsafe { restride(in_slot(slot), own, held.as_mut_ptr(), width, key_dim) });
                }
                let held = held.as_mut_ptr();
                let place = |slot: Option<u32>| slot.filter(|_| is_whole).map_or(held, in_slot);
                let probe = |token: usize| block.probes[token * 2 * key_dim..][..2 * key_dim].split_at(key_dim);
                let mut from = place(slot_before);
                // SAFETY: a place has a whole strip, and a slot that it is in is stored to by this task or by none.
                let mut recalled = if DELTA { unsafe { recall(s, from, probe(0).1) } } else { wide.splat(0.0) };
                for (token, row) in rows.clone().enumerate() {
                    let (decay, value) =
                        (block.decays[token], wide.read(&block.values[token * padded + index * width..], S::LANES));
                    let news = if DELTA { wide.fma(recalled, wide.splat(-decay), value) } else { value };
                    let written = wide.mul(news, wide.splat(block.strengths[token]));
                    let ((query, key), to) = (probe(token), place(stores[row]));
                    let sweep = Sweep::<S> { s, from, to, query, key, decay, written };
                    let mut read;
                    // SAFETY: as above, and a batch lets no other span use a slot that this one stores to.
                    unsafe {
                        [read, recalled] = match row + 1 < rows.end {
                            true => sweep.run::<DELTA, false>(probe(token + 1).1),
                            false => sweep.run::<false, true>(key),
                        };
                        if let Some(slot) = stores[row].filter(|_| !is_whole) {
                            restride(held, width, in_slot(slot), own, key_dim);
                        }
                    }
                    if !DELTA {
                        read = wide.fma(value, wide.splat(skip), read);
                    }
                    // SAFETY: these rows and columns are this task's alone.
                    wide.write_partly(unsafe { self.output.part(row, start..start + own) }, read);
                    from = to;
                }
            }
        }
    }

    /// Fills `block` for some `columns` of a head, and prefetches for the next block of a span that ends at `end`.
    #[inline(always)]
    fn prepare<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        end: usize,
        head: usize,
        columns: &Range<usize>,
        block: &mut Block,
    ) {
        let (heads, padded) = (self.scan.heads, block.values.len() / BLOCK);
        let (key_dim, first_key, rate) =
            (heads.key_dim, heads.key_head_of(head) * heads.key_dim, self.scan.a_log[head].exp());
        let parts = |row: usize| {
            let (row, values) = (self.input.row(row), 2 * heads.keys() + head * heads.value_dim);
            [&row[first_key..][..key_dim], &row[heads.keys() + first_key..][..key_dim], &row[values..][columns.clone()]]
        };
        for (token, row) in rows.enumerate() {
            if row + BLOCK < end {
                parts(row + BLOCK).into_iter().for_each(prefetch_values);
            }
            let ([query, key, values], steps) = (parts(row), self.steps.row(row));
            let (own, padding) = block.values[token * padded..][..padded].split_at_mut(values.len());
            s.copy(values, own);
            padding.fill(0.0);
            let (to_query, to_key) = block.probes[token * 2 * key_dim..][..2 * key_dim].split_at_mut(key_dim);
            let mut dt = softplus(steps[head] + self.scan.dt_bias[head]);
            block.strengths[token] = match self.scan.rule {
                ScanRule::Delta => {
                    normalize(s, query, key_dim as f32, to_query);
                    normalize(s, key, 1.0, to_key);
                    1.0 / (1.0 + (-steps[heads.value_heads + head]).exp())
                }
                ScanRule::Mamba { dt_limits: [least, most], .. } => {
                    s.copy(query, to_query);
                    s.copy(key, to_key);
                    dt = dt.clamp(least, most);
                    dt
                }
            };
            // A subnormal factor would cost some processors a hundred cycles for each product.
            block.decays[token] = Some((-rate * dt).exp()).filter(|decay| !decay.is_subnormal()).unwrap_or(0.0);
        }
    }
}

#[inline(always)]
fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// Gives `vector` the length `1 / √divisor`.
#[inline(always)]
fn normalize<S: Simd>(s: S, vector: &[f32], divisor: f32, output: &mut [f32]) {
    let mut squares = s.splat(0.0);
    for chunk in vector.chunks(S::LANES) {
        let chunk = s.read_padded(chunk);
        squares = s.fma(chunk, chunk, squares);
    }
    let scale = 1.0 / ((s.sum_lanes(squares) + Scan::<()>::L2_EPS) * divisor).sqrt();
    for (to, value) in output.iter_mut().zip(vector) {
        *to = value * scale;
    }
}

/// Copies the columns that both sides have, between two matrices of these strides.
///
/// # Safety
/// Each side has so many `rows`, they do not overlap, and nothing else writes `from` or uses `to`.
unsafe fn restride(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize, rows: usize) {
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            copy_nonoverlapping(from.add(row * from_stride), to.add(row * to_stride), from_stride.min(to_stride))
        };
    }
}

/// Computes `keyᵀ · strip`, to the same bits as a [`Sweep`] does for the next key.
///
/// # Safety
/// `strip` is readable for a row for each value of `key`.
#[inline(always)]
unsafe fn recall<S: Simd>(s: S, strip: *const f32, key: &[f32]) -> Row<S> {
    let wide = Interleaved::<S, VECTORS>(s);
    let (mut even, mut odd) = (wide.splat(0.0), wide.splat(0.0));
    let (pairs, last) = key.as_chunks::<2>();
    // SAFETY: the caller's promise.
    unsafe {
        for (pair, &[first, second]) in pairs.iter().enumerate() {
            even = wide.fma(wide.splat(first), load(s, strip, 2 * pair), even);
            odd = wide.fma(wide.splat(second), load(s, strip, 2 * pair + 1), odd);
        }
        if let &[last] = last {
            even = wide.fma(wide.splat(last), load(s, strip, key.len() - 1), even);
        }
    }
    wide.add(even, odd)
}

/// # Safety
/// The strip has this row.
#[inline(always)]
unsafe fn load<S: Simd>(s: S, strip: *const f32, row: usize) -> Row<S> {
    // SAFETY: the caller's promise.
    unsafe { [s.load(strip.add(row * VECTORS * S::LANES)), s.load(strip.add((row * VECTORS + 1) * S::LANES))] }
}

/// One token's work on a strip: `to = decay · from + key ⊗ written`.
struct Sweep<'a, S: Simd> {
    s: S,
    from: *const f32,
    to: *mut f32,
    query: &'a [f32],
    key: &'a [f32],
    decay: f32,
    written: Row<S>,
}

impl<S: Simd> Sweep<'_, S> {
    /// Returns `queryᵀ · to` and, if it `RECALLS`, `next_keyᵀ · to`. Even and odd rows have sums of their own, so that no
    /// sum waits for the one before. If it `PREFETCHES`, it does so for the strip that follows `from`.
    ///
    /// # Safety
    /// `from` and `to` have a row for each value of the key, and are equal or apart. Nothing else writes `from` or
    /// uses `to`.
    #[inline(always)]
    unsafe fn run<const RECALLS: bool, const PREFETCHES: bool>(&self, next_key: &[f32]) -> [Row<S>; 2] {
        let (wide, rows) = (Interleaved::<S, VECTORS>(self.s), self.key.len());
        assert!(self.query.len() == rows && next_key.len() == rows, "a query and its keys differ in length");
        let (mut even, mut odd) = ([wide.splat(0.0); 2], [wide.splat(0.0); 2]);
        // SAFETY: the caller's promise, and the assertion.
        unsafe {
            for pair in 0..rows / 2 {
                self.row::<RECALLS, PREFETCHES, 0>(2 * pair, next_key, &mut even);
                self.row::<RECALLS, PREFETCHES, 1>(2 * pair, next_key, &mut odd);
            }
            if rows % 2 == 1 {
                self.row::<RECALLS, PREFETCHES, 0>(rows - 1, next_key, &mut even);
            }
        }
        [wide.add(even[0], odd[0]), wide.add(even[1], odd[1])]
    }

    /// # Safety
    /// As for [`Sweep::run`], and the strips and the keys have the row `first + AT`.
    #[inline(always)]
    unsafe fn row<const RECALLS: bool, const PREFETCHES: bool, const AT: usize>(
        &self,
        first: usize,
        next_key: &[f32],
        [read, recalled]: &mut [Row<S>; 2],
    ) {
        let (s, wide, width) = (self.s, Interleaved::<S, VECTORS>(self.s), VECTORS * S::LANES);
        if PREFETCHES {
            let ahead = self.from.wrapping_add((self.key.len() + first + AT) * width).cast::<u8>();
            for line in 0..(width * size_of::<f32>()).div_ceil(CACHE_LINE) {
                prefetch_far(ahead.wrapping_add(line * CACHE_LINE));
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            let added = wide.mul([s.load_splat::<AT>(self.key.as_ptr().add(first)); VECTORS], self.written);
            let state = wide.fma(load(s, self.from, first + AT), wide.splat(self.decay), added);
            s.store(self.to.add((first + AT) * width), state[0]);
            s.store(self.to.add((first + AT) * width + S::LANES), state[1]);
            *read = wide.fma([s.load_splat::<AT>(self.query.as_ptr().add(first)); VECTORS], state, *read);
            if RECALLS {
                *recalled = wide.fma([s.load_splat::<AT>(next_key.as_ptr().add(first)); VECTORS], state, *recalled);
            }
        }
    }
}
