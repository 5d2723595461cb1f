//! Panels of weights that were saved quantized. They keep the checkpoint's own codes and scales, in another order.
//!
//! Each part of a fused matrix has panels of its own, in its own form. Those lie on the lanes of the matrix's output, so
//! a part that begins or ends within a vector has zeros in the other lanes, and the parts' sums are simply added.

pub(crate) mod codes;
pub(crate) mod layout;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use self::codes::{Coding, Levels, QUADS, STEP, with_levels};
use self::layout::{GRAIN, GRAINS, Grouping, Layout};
use crate::cpu::context::Context;
use crate::cpu::memory::{Region, Shared};
use crate::cpu::simd::{Bytes, Isa, MAX_LANES, vectorized};
use crate::{Codes, Dtype, Error, Fusion, PADDING, ReadBuffer, Result, Scheme, Table, Values, WeightPart, Weights};

/// The panels of a tile. A part's are padded to a multiple of it.
pub(crate) const STREAMS: usize = 4;

/// What a matrix of such panels has beside its words.
#[derive(Default)]
pub(crate) struct Packed {
    pub(crate) parts: Vec<Part>,
    /// Parts that can share their activations have one of these.
    pub(crate) inputs: Vec<Input>,
}

pub(crate) struct Part {
    pub(crate) layout: Layout,
    /// Which of the inputs it multiplies.
    pub(crate) input: usize,
    /// Its first word in the matrix.
    pub(crate) start: usize,
    outputs: Range<usize>,
    /// The vectors of the output that it has panels for.
    pub(crate) vectors: Range<usize>,
    /// One for what a gate multiplies, and otherwise zero.
    pub(crate) place: usize,
    pub(crate) planes: Vec<Plane>,
}

/// The form of the activations that a part multiplies.
#[derive(Clone, PartialEq)]
pub(crate) struct Input {
    pub(crate) map: Option<Arc<[u32]>>,
    pub(crate) grouping: Grouping,
    /// Without it they stay float32.
    pub(crate) rounding: Option<Rounding>,
}

/// How activations are quantized to int8.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rounding {
    /// Whether each grain has an integer sum of its own, and not only each step.
    pub(crate) by_grain: bool,
    /// Whether a slice has one scale, and not each of its integer sums. That saves a multiplication for each, and is how
    /// llama.cpp multiplies a K-quant.
    pub(crate) by_slice: bool,
    /// The byte that stands for a level of zero.
    pub(crate) zero: u8,
    /// Whether the weights' bytes take all eight bits, so that 16-bit sums cannot hold their products.
    pub(crate) full: bool,
}

/// A table's levels as bytes, times a factor. Levels that need more digits are the sum of two planes.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub(crate) bytes: [u8; 16],
    pub(crate) factor: f32,
}

impl Plane {
    fn of(table: Table, zero: u8) -> Vec<Self> {
        let factors: &[f32] = match table {
            Table::E2m1 => &[0.5],
            Table::Iq4 => &[1.0],
            Table::Nf4 => &[1.0 / 127.0, 1.0 / 127.0 / 254.0],
            Table::Fp4 => &[1.0 / 12.0, 1.0 / 192.0],
        };
        let mut rest = *table.levels();
        let plane = |&factor: &f32| {
            let whole = rest.map(|level| (level / factor).round());
            rest = std::array::from_fn(|code| rest[code] - whole[code] * factor);
            Self { bytes: whole.map(|level| zero.wrapping_add_signed(level as i8)), factor }
        };
        factors.iter().map(plane).collect()
    }
}

/// How a part is held, and what it multiplies.
fn form_of(part: &WeightPart, isa: Isa, exact: bool) -> (Layout, Input) {
    let (coding, scheme, columns, map) = match part {
        WeightPart::Floats(tensor) => (Coding::Floats(floats_of(tensor.values())), None, tensor.columns(), None),
        WeightPart::Quantized(tensor) => {
            let coding = match tensor.scheme().codes {
                Codes::Integer { bits: 8, .. } if !isa.takes_unsigned() => Coding::Signed,
                Codes::Integer { bits, .. } => Coding::Unsigned(bits.into()),
                Codes::Table(table) => Coding::Table(table),
                Codes::E4m3 => Coding::E4m3,
                Codes::E5m2 => Coding::E5m2,
            };
            (coding, Some(tensor.scheme()), tensor.held_columns(), tensor.column_map().cloned())
        }
    };
    let layout = Layout::new(coding, scheme, columns, isa.lanes());
    let zero_and_full = match coding {
        Coding::Unsigned(bits) => Some((1 << (bits - 1), bits == 8)),
        Coding::Table(Table::E2m1) => Some((12, false)),
        Coding::Signed | Coding::Table(_) => Some((if isa.takes_unsigned() { 128 } else { 0 }, true)),
        Coding::E4m3 | Coding::E5m2 | Coding::Floats(_) => None,
    };
    // A 16-bit sum holds the products of only a grain of 6-bit codes.
    let by_grain = !layout.grouping.group.is_multiple_of(STEP) || coding == Coding::Unsigned(6);
    let by_slice = scheme.is_some_and(Scheme::has_super_blocks);
    let rounding = zero_and_full.filter(|_| !exact && isa.multiplies_bytes()).map(|(zero, full)| Rounding {
        by_grain,
        by_slice,
        zero,
        full,
    });
    (layout, Input { map, grouping: layout.grouping, rounding })
}

fn floats_of(values: Values) -> Dtype {
    match values {
        Values::F32(_) => Dtype::F32,
        Values::Bf16(_) => Dtype::Bf16,
        Values::F16(_) => Dtype::F16,
    }
}

impl Packed {
    /// Packs the weights, and gives the matrix's words too.
    pub(super) fn new(
        context: &Context,
        Weights { mut parts, fusion, format, .. }: Weights,
    ) -> Result<(Self, Region<u32>)> {
        let (isa, lanes, exact) = (context.isa, context.isa.lanes(), format.dtype() == Dtype::F32);
        let (mut packed, mut len) = (Self::default(), 0);

        for (index, part) in parts.iter_mut().enumerate() {
            if let (WeightPart::Floats(tensor), false) = (&mut *part, exact) {
                *tensor = tensor.to_dtype(format.dtype());
            }
            let (layout, input) = form_of(part, isa, exact);
            let planes = match (layout.coding, input.rounding) {
                (Coding::Table(table), Some(rounding)) => Plane::of(table, rounding.zero),
                _ => vec![Plane { bytes: [0; 16], factor: 1.0 }],
            };
            let input = packed.inputs.iter().position(|other| *other == input).unwrap_or_else(|| {
                packed.inputs.push(input);
                packed.inputs.len() - 1
            });
            let (first, place) = match fusion {
                Fusion::Stacked => (packed.parts.last().map_or(0, |last| last.outputs.end), 0),
                Fusion::Gated => (0, index),
            };
            let outputs = first..first + part.rows();
            let vectors = first / (STREAMS * lanes) * STREAMS..outputs.end.div_ceil(STREAMS * lanes) * STREAMS;
            let start = len;
            len += vectors.len() * layout.panel_len();
            packed.parts.push(Part { layout, input, start, outputs, vectors, place, planes });
        }
        let mut words = context.weights.borrow_mut().take(len)?;
        for (part, source) in packed.parts.iter().zip(&parts) {
            part.fill(context, source, &mut words[part.start..])?;
        }
        Ok((packed, words))
    }

    /// Dequantizes the weights of one output of a stacked matrix.
    pub(super) fn read_row<S: Bytes>(&self, s: S, words: &[u32], output: usize, to: &mut [f32]) {
        let words: &[f32] = bytemuck::cast_slice(words);
        let part = self.parts.iter().find(|part| part.outputs.contains(&output)).expect("each output has a part");
        let (layout, map, lanes) = (&part.layout, self.inputs[part.input].map.as_deref(), S::LANES);
        let panel = &words[part.start + (output / lanes - part.vectors.start) * layout.panel_len()..];
        let (mut scales, mut weights) = ([0.0; 2 * GRAINS * MAX_LANES], [0.0; STEP * MAX_LANES]);
        to.fill(0.0);
        for index in 0..layout.grouping.slices {
            let (slice, columns) = (layout.slice(index), layout.grouping.columns_of(index));
            let header = &panel[slice.header..slice.codes];
            vectorized!(s, layout.expand_header(s, header, slice.groups, 1.0, &mut scales, 2 * S::LANES));
            for (step, codes) in panel[slice.codes..slice.end].chunks(layout.coding.bits() * lanes).enumerate() {
                layout.dequantize(s, codes, step, (&scales, 2 * lanes), &mut weights);
                for (column, weights) in
                    (columns.start + step * STEP..columns.end).zip(weights.chunks(lanes).take(STEP))
                {
                    match map.map_or(column as u32, |map| map[column]) {
                        PADDING => {}
                        input => to[input as usize] = weights[output % lanes],
                    }
                }
            }
        }
    }
}

impl Part {
    fn fill(&self, context: &Context, source: &WeightPart, words: &mut [u32]) -> Result<()> {
        let (layout, words, failure) = (&self.layout, Shared::new(words), OnceLock::new());
        let (lanes, panel_len, grouping) = (layout.lanes, layout.panel_len(), &layout.grouping);
        let (first, code_bytes) = (self.outputs.start / MAX_LANES, layout.coding.bits().div_ceil(8));
        context.pool.run_claims(self.outputs.end.div_ceil(MAX_LANES) - first, |claims, _| {
            let mut buffer = ReadBuffer::default();
            for task in claims.filter(|_| failure.get().is_none()).map(|task| first + task) {
                let outputs = self.outputs.start.max(task * MAX_LANES)..self.outputs.end.min((task + 1) * MAX_LANES);
                let rows = outputs.start - self.outputs.start..outputs.end - self.outputs.start;
                let (codes, scales) = match source {
                    WeightPart::Floats(tensor) => (&tensor.bytes()[rows.start * grouping.columns * code_bytes..], None),
                    WeightPart::Quantized(tensor) => match tensor.read(rows, &mut buffer) {
                        Ok(rows) => (&rows.codes[..], Some(rows)),
                        Err(error) => {
                            failure.get_or_init(|| error);
                            continue;
                        }
                    },
                };
                // A slice stays in the first-level cache while each row is written into it.
                for index in 0..grouping.slices {
                    let (slice, columns) = (layout.slice(index), grouping.columns_of(index));
                    for (row, output) in outputs.clone().enumerate() {
                        // SAFETY: these outputs have panels of their own, and one task.
                        let panel = unsafe { words.part((output / lanes - self.vectors.start) * panel_len, panel_len) };
                        let codes = &codes[(row * grouping.columns + columns.start) * code_bytes..];
                        let (lane, codes) = (output % lanes, &codes[..columns.len() * code_bytes]);
                        layout.coding.fill(&mut panel[slice.codes..slice.end], lanes, lane, codes);
                        if let Some(rows) = scales {
                            layout.fill_header(&mut panel[slice.header..slice.codes], index, lane, rows, row);
                        }
                    }
                }
            }
        });
        failure.into_inner().map_or(Ok(()), |error| Err(Error::Read(error)))
    }
}

impl Layout {
    /// Writes the weights of a slice's `step`, which has these `codes`, a column at a time. `scales` and their stride are
    /// those of [`Layout::expand_header`].
    pub(crate) fn dequantize<S: Bytes>(
        &self,
        s: S,
        codes: &[f32],
        step: usize,
        scales: (&[f32], usize),
        to: &mut [f32],
    ) {
        let groups = [0, 1].map(|grain| usize::from(self.grouping.group_of[step * STEP / GRAIN + grain]));
        let (codes, scales) =
            (&codes[..self.coding.bits() * S::LANES], groups.map(|group| &scales.0[group * scales.1..]));
        // SAFETY: `codes` was cut to hold a step of this coding.
        unsafe { with_levels!(self.coding, |levels| vectorized!(s, dequantize(s, levels, codes.as_ptr(), scales, to))) }
    }
}

/// `scales` has a vector of scales and one of offsets for each of the step's grains.
///
/// # Safety
/// `step` is readable for a step of these `levels`.
#[inline(always)]
unsafe fn dequantize<S: Bytes>(s: S, levels: impl Levels, step: *const f32, scales: [&[f32]; 2], to: &mut [f32]) {
    let (to, scales) = (&mut to[..STEP * S::LANES], [&scales[0][..2 * S::LANES], &scales[1][..2 * S::LANES]]);
    for quad in 0..QUADS {
        let scales = scales[4 * quad / GRAIN];
        let (scale, offset) = (s.read(scales), s.read(&scales[S::LANES..]));
        for which in 0..4 {
            // SAFETY: the caller's promise.
            let levels = unsafe { levels.load(s, step, quad, which) };
            s.write(&mut to[(4 * quad + which) * S::LANES..], s.fma(levels, scale, offset));
        }
    }
}
