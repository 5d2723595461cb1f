//! The matmul for weights that were saved quantized.
//!
//! The scales of a tile's slice are first expanded to float32, so the loops over codes know nothing of how those were
//! saved. The first rows unpack the codes as they multiply them. The others read them unpacked, as bytes or floats, and
//! share one loop for all forms. Both ways do the same arithmetic, so a row's result does not depend on its batch.

mod activations;
mod floats;
mod integers;
mod strip;

use self::strip::{Strip, UNPACKED_WORDS, group_stride};
use super::kernel::{FOREIGN, Kernel, Place};
use super::reading::Reading;
use super::task::{Matmul, PASS_WORDS, Task};
use crate::cpu::lookahead;
use crate::cpu::matrix::Shape;
use crate::cpu::matrix::packed::layout::{GRAINS, SLICE};
use crate::cpu::matrix::packed::{Input, Packed, Part, STREAMS};
use crate::cpu::memory::{CACHE_LINE, Scratch};
use crate::cpu::simd::{Bytes, Isa, prefetch_far, with_dots};

/// Each stream is prefetched this many words beyond the next slice, so that a slice's end has come before it is read.
const AHEAD: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct PackedKernel<'a, S> {
    pub(super) s: S,
    pub(super) isa: Isa,
    pub(super) packed: &'a Packed,
}

/// The words of a slice of a packed row.
fn slice_words(input: &Input) -> usize {
    if input.rounding.is_some() { activations::WORDS } else { floats::WORDS }
}

fn row_words(inputs: &[Input]) -> usize {
    inputs.iter().map(|input| input.grouping.slices * slice_words(input)).sum()
}

impl<S: Bytes> Kernel for PackedKernel<'_, S> {
    type S = S;
    const TILE_ROWS: usize = integers::tile_rows::<S>();
    const LEAST_STREAMS: usize = STREAMS;
    const PACKING: usize = 4;

    fn vectors(self) -> S {
        self.s
    }

    fn check(shape: Shape) {
        assert_eq!(shape.lanes, S::LANES, "{FOREIGN}");
    }

    fn reading(isa: Isa, rows: usize) -> Reading {
        Reading::new(isa, STREAMS, rows > integers::FIRST_ROWS)
    }

    fn row_len(self, _: Shape) -> usize {
        row_words(&self.packed.inputs)
    }

    fn spare_len(_: usize) -> usize {
        GRAINS * group_stride::<S>() + UNPACKED_WORDS
    }

    unsafe fn pack_row(self, row: &[f32], _: &mut Scratch, mut place: Place) {
        let (mut values, sums_halves) = ([0.0; SLICE], self.isa.sums_halves());
        for input in &self.packed.inputs {
            let (grouping, words) = (&input.grouping, slice_words(input));
            for slice in 0..grouping.slices {
                // SAFETY: each slice of each input has a place of its own, and the row is the caller's.
                let (to, columns) = (unsafe { place.of(slice, words) }, grouping.columns_of(slice));
                if input.rounding.is_none() {
                    activations::gather(row, input, columns, &mut to[..SLICE]);
                    continue;
                }
                activations::gather(row, input, columns.clone(), &mut values);
                activations::quantize(self.s, input, sums_halves, &mut values, columns.len(), to);
            }
            place.start += grouping.slices * words * place.rows;
        }
    }

    fn sum_task(self, matmul: &Matmul, task: &Task, spare: &mut [f32], sums: &mut [f32]) {
        sums.fill(0.0);
        self.packed.parts.iter().for_each(|part| self.add_part(part, matmul, task, spare, sums));
    }
}

impl<S: Bytes> PackedKernel<'_, S> {
    fn add_part(self, part: &Part, matmul: &Matmul, task: &Task, spare: &mut [f32], sums: &mut [f32]) {
        let (layout, input, rows) = (&part.layout, &self.packed.inputs[part.input], task.rows.len());
        let (per_vector, panel_len) = (matmul.shape.panels_per_vector(), layout.panel_len());
        let own = task.panels.start / per_vector..(task.panels.end / per_vector).next_multiple_of(STREAMS);
        let vectors = own.start.max(part.vectors.start)..own.end.min(part.vectors.end);
        if vectors.is_empty() {
            return;
        }
        // Tiles go down all the streams at once.
        let (stream_len, slices, words) = (vectors.len() / STREAMS, layout.grouping.slices, slice_words(input));
        let weights = &matmul.words[part.start + (vectors.start - part.vectors.start) * panel_len..];
        let activations = &task.activations[rows * row_words(&self.packed.inputs[..part.input])..];
        let sums_strides = [task.sums_stride, stream_len * per_vector * S::LANES];
        let (scales, unpacked) = spare.split_at_mut(GRAINS * group_stride::<S>());
        let pass_len = slices.div_ceil((rows * slices * words).div_ceil(PASS_WORDS));
        lookahead::note_streams(weights, stream_len * panel_len, STREAMS);
        let lead = task.reading.lead.unwrap_or(layout.slice(0).end + AHEAD);
        // No earlier slice has prefetched the start of these streams.
        for line in (0..lead).step_by(CACHE_LINE / size_of::<f32>()) {
            for stream in 0..STREAMS {
                prefetch_far(weights.as_ptr().wrapping_add(stream * stream_len * panel_len + line).cast());
            }
        }

        for pass in (0..slices).step_by(pass_len).map(|start| start..slices.min(start + pass_len)) {
            for panel in 0..stream_len {
                let panels = &weights[panel * panel_len..][..((STREAMS - 1) * stream_len + 1) * panel_len];
                let first_sum = ((vectors.start - own.start + panel) * per_vector + part.place) * S::LANES;
                let sums =
                    &mut sums[first_sum..][..(rows - 1) * sums_strides[0] + (STREAMS - 1) * sums_strides[1] + S::LANES];
                for index in pass.clone() {
                    let slice = layout.slice(index);
                    let mut ahead = slice.header + lead;
                    if pass.len() < slices && ahead >= layout.slice(pass.end - 1).end {
                        ahead += panel_len + layout.slice(pass.start).header - layout.slice(pass.end - 1).end;
                    }
                    let strip = Strip {
                        layout,
                        slice,
                        panels,
                        stride: stream_len * panel_len,
                        rows,
                        activations: &activations[index * rows * words..][..rows * words],
                        sums,
                        sums_strides,
                        scales,
                        unpacked: &mut unpacked[..UNPACKED_WORDS],
                        ahead: panels.as_ptr().wrapping_add(ahead),
                        is_near: task.reading.lead.is_some(),
                    };
                    match input.rounding {
                        Some(rounding) => with_dots!(self.isa, |d| integers::add(d, rounding, &part.planes, strip)),
                        None => floats::add(self.s, strip),
                    }
                }
            }
        }
    }
}
