//! Weights, packed once so that the matmul reads them in order.
//!
//! A *panel* holds one vector's worth of outputs for every input, a *step* of inputs at a time: a pair, or a group of
//! quantized ones. A gated matrix alternates the panels of its gate with those of its other part.

pub(crate) mod compact;
pub(crate) mod fixed;
pub(crate) mod floats;
pub(crate) mod integers;
pub(crate) mod packed;
mod smoothing;
pub(crate) mod winograd;

use half::{bf16, f16};

use self::packed::Packed;
use super::context::Context;
use super::memory::{Buffer, Region, Scratch, Shared};
use super::quantize;
use super::simd::{Dots, vectorized, with_dots, with_simd};
use crate::{Bits, Dtype, Fusion, NO_ROW, Result, Tensor, Values, Weights};

pub struct Matrix {
    pub(crate) words: Region<u32>,
    pub(crate) shape: Shape,
    /// The smoothing factors of a quantized matrix: what each input's weights were divided by.
    pub(crate) factors: Vec<f32>,
    pub(crate) packed: Packed,
}

/// The weight format of a panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Floats(Dtype),
    Winograd,
    Fixed,
    Compact,
    Integers(Bits),
    /// Weights that were saved quantized. Each part has panels of its own length, and this is their mean.
    Packed {
        panel_len: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// For a gated matrix, this counts one part.
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    pub(crate) fusion: Fusion,
    pub(crate) lanes: usize,
    pub(crate) format: Format,
}

impl Shape {
    /// `dims` has the outputs and the inputs of each part.
    fn new(dims: &[(usize, usize)], fusion: Fusion, lanes: usize, format: Format) -> Self {
        let (first_outputs, inputs) = dims[0];
        assert!(inputs > 0 && dims.iter().all(|part| part.1 == inputs), "fused parts must read one input");
        let outputs = match fusion {
            Fusion::Stacked => dims.iter().map(|part| part.0).sum(),
            Fusion::Gated => {
                assert!(dims.len() == 2 && dims[0] == dims[1], "a gated matrix has two parts of one shape");
                first_outputs
            }
        };
        Self { outputs, inputs, fusion, lanes, format }
    }

    /// How many panels make one vector of the output.
    pub(crate) fn panels_per_vector(&self) -> usize {
        match self.fusion {
            Fusion::Stacked => 1,
            Fusion::Gated => 2,
        }
    }

    pub(crate) fn panels(&self) -> usize {
        self.outputs.div_ceil(self.lanes) * self.panels_per_vector()
    }

    /// The number of steps along the inputs. The last is padded with zeros.
    pub(crate) fn steps(&self) -> usize {
        match self.format {
            Format::Floats(_) => self.inputs.div_ceil(2),
            Format::Winograd => self.inputs.div_ceil(winograd::BLOCK) * self.lanes,
            Format::Fixed | Format::Compact => self.inputs.div_ceil(2).next_multiple_of(self.lanes),
            Format::Integers(_) => self.inputs.div_ceil(quantize::GROUP),
            Format::Packed { .. } => unreachable!("each part has steps of its own"),
        }
    }

    pub(crate) fn panel_len(&self) -> usize {
        self.lanes
            * match self.format {
                Format::Floats(held) => self.steps() * held.bytes() / 2,
                Format::Winograd => winograd::vectors(self.steps()),
                Format::Fixed => fixed::vectors(self.steps()),
                Format::Compact => compact::vectors(self.steps()),
                Format::Integers(bits) => integers::vectors(bits, self.steps()),
                Format::Packed { panel_len } => return panel_len,
            }
    }

    /// The panel and lane of row `row` of part `part`, which comes after `before` rows of earlier parts.
    fn lane_of(&self, part: usize, before: usize, row: usize) -> (usize, usize) {
        match self.fusion {
            Fusion::Stacked => ((before + row) / self.lanes, (before + row) % self.lanes),
            Fusion::Gated => (2 * (row / self.lanes) + part, row % self.lanes),
        }
    }
}

impl Matrix {
    pub(crate) fn of_floats(context: &Context, parts: &[Tensor], fusion: Fusion, asked: Dtype) -> Result<Self> {
        let parts = Vec::from_iter(parts.iter().map(|part| part.to_dtype(asked)));
        let isa = context.isa;
        if asked == Dtype::Bf16 && isa.has_fixed_point() {
            return Self::by_lanes(context, &parts, fusion, Format::Compact, |panel, lane, row, _| {
                with_simd!(isa, |s| vectorized!(s, compact::fill_lane(s, panel, lane, row)))
            });
        }
        if asked == Dtype::F16 && isa.has_fixed_point() {
            return Self::by_lanes(context, &parts, fusion, Format::Fixed, |panel, lane, row, _| {
                with_simd!(isa, |s| vectorized!(s, fixed::fill_lane(s, panel, lane, row)))
            });
        }
        // Float32 weights that were saved from a 16-bit type are stored in that type. No sum changes, and half as much
        // is read.
        let fits = |held: &Dtype| parts.iter().all(|part| floats::fit(&context.pool, part, *held));
        let held = [Dtype::Bf16, Dtype::F16].into_iter().filter(|_| asked == Dtype::F32).find(fits).unwrap_or(asked);
        let mut matrix = Self::zeroed(context, &parts, fusion, Format::Floats(held))?;
        let size = [matrix.shape.lanes, matrix.shape.inputs];
        matrix.fill(context, &parts, |panel, lane, rows, _| match (rows, held) {
            (Values::F32(rows), Dtype::F32) => floats::fill(panel, size, lane, rows, |value| value),
            (Values::F32(rows), Dtype::Bf16) => floats::fill(panel, size, lane, rows, floats::cut_to_bf16),
            (Values::F32(rows), Dtype::F16) => floats::fill(panel, size, lane, rows, floats::cut_to_f16),
            (Values::Bf16(rows), _) => floats::fill(panel, size, lane, rows, |value| value),
            (Values::F16(rows), _) => floats::fill(panel, size, lane, rows, |value| value),
        });
        Ok(matrix)
    }

    /// Packs float32 weights for Winograd's inner product. The instruction set must have
    /// [`MAX_LANES`](super::simd::MAX_LANES) lanes.
    pub(crate) fn winograd(context: &Context, parts: &[Tensor], fusion: Fusion) -> Result<Self> {
        let isa = context.isa;
        Self::by_lanes(context, parts, fusion, Format::Winograd, |panel, lane, row, _| {
            with_simd!(isa, |s| vectorized!(s, winograd::fill_lane(s, panel, lane, row)))
        })
    }

    pub(crate) fn of_integers(
        context: &Context,
        parts: &[Tensor],
        fusion: Fusion,
        bits: Bits,
        norm_weight: Option<&[f32]>,
    ) -> Result<Self> {
        let (isa, factors) = (context.isa, smoothing::factors(&context.pool, parts, parts[0].columns(), norm_weight));
        let inverses: Vec<f32> = factors.iter().map(|factor| factor.recip()).collect();
        let matrix = Self::by_lanes(context, parts, fusion, Format::Integers(bits), |panel, lane, row, spare| {
            let smoothed = quantize::smooth(row, &inverses, spare);
            with_dots!(isa, |d| vectorized!(d.simd(), integers::fill_lane(d, bits, panel, lane, smoothed)))
        })?;
        Ok(Self { factors, ..matrix })
    }

    /// For weights of which at least one part was saved quantized.
    pub(crate) fn packed(context: &Context, weights: Weights) -> Result<Self> {
        let dims = Vec::from_iter(weights.parts.iter().map(|part| (part.rows(), part.columns())));
        let shape = Shape::new(&dims, weights.fusion, context.isa.lanes(), Format::Packed { panel_len: 0 });
        let (packed, words) = Packed::new(context, weights)?;
        let panel_len = packed.parts.iter().map(|part| part.layout.panel_len()).sum::<usize>() / dims.len();
        Ok(Self { words, shape: Shape { format: Format::Packed { panel_len }, ..shape }, factors: Vec::new(), packed })
    }

    /// Calls `fill` with each output's panel, its lane there, its weights, and scratch space to smooth them in.
    fn by_lanes(
        context: &Context,
        parts: &[Tensor],
        fusion: Fusion,
        format: Format,
        fill: impl Fn(&mut [u32], usize, &[f32], &mut [f32]) + Sync,
    ) -> Result<Self> {
        let mut matrix = Self::zeroed(context, parts, fusion, format)?;
        let inputs = matrix.shape.inputs;
        matrix.fill(context, parts, |panel, first_lane, rows, scratch| {
            let (row, spare) = scratch.take(inputs + quantize::smoothed_len(inputs)).split_at_mut(inputs);
            for (lane, start) in (first_lane..).zip((0..rows.count()).step_by(inputs)) {
                rows.widen(start, row);
                fill(panel, lane, row, spare);
            }
        });
        Ok(matrix)
    }

    fn zeroed(context: &Context, parts: &[Tensor], fusion: Fusion, format: Format) -> Result<Self> {
        let dims = Vec::from_iter(parts.iter().map(|part| (part.rows(), part.columns())));
        let shape = Shape::new(&dims, fusion, context.isa.lanes(), format);
        Ok(Self {
            words: context.weights.borrow_mut().take(shape.panels() * shape.panel_len())?,
            shape,
            factors: Vec::new(),
            packed: Packed::default(),
        })
    }

    /// Calls `fill` with each panel, the first of its lanes that a part has rows for, and those rows.
    fn fill(
        &mut self,
        context: &Context,
        parts: &[Tensor],
        fill: impl Fn(&mut [u32], usize, Values, &mut Scratch) + Sync,
    ) {
        const PANELS_A_TASK: usize = 4;
        let (shape, mut before, words) = (self.shape, 0, Shared::new(&mut self.words));
        for (index, part) in parts.iter().enumerate() {
            let (rows, values) = (part.rows(), part.values());
            // A stacked part may begin in the middle of a panel.
            let skipped = shape.lane_of(index, before, 0).1;
            let panels = (skipped + rows).div_ceil(shape.lanes);
            context.pool.run(panels.div_ceil(PANELS_A_TASK), |task, scratch| {
                for panel in task * PANELS_A_TASK..panels.min((task + 1) * PANELS_A_TASK) {
                    let first = (panel * shape.lanes).saturating_sub(skipped);
                    let end = ((panel + 1) * shape.lanes - skipped).min(rows);
                    let (panel, lane) = shape.lane_of(index, before, first);
                    // SAFETY: these rows have a panel of their own, and one task.
                    let panel = unsafe { words.part(panel * shape.panel_len(), shape.panel_len()) };
                    fill(panel, lane, values.between(first * shape.inputs, end * shape.inputs), scratch);
                }
            });
            before += rows;
        }
    }

    /// Reads rows back out of the panels, so that a tied embedding and head are one copy. It fills the columns
    /// of `output` from `first` on.
    pub(crate) fn embed(&self, context: &Context, ids: &[u32], scale: f32, output: &mut Buffer, first: usize) {
        let (shape, isa) = (self.shape, context.isa);
        assert_eq!(shape.fusion, Fusion::Stacked, "a gated matrix is no table");
        assert!(ids.iter().all(|&id| id == NO_ROW || (id as usize) < shape.outputs), "an id lies past the table");
        let output = output.share();
        context.pool.run_rows(ids.len(), shape.panel_len(), |rows| {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let to = unsafe { output.part(row, first..first + shape.inputs) };
                if ids[row] == NO_ROW {
                    to.fill(0.0);
                    continue;
                }
                let (panel, lane) = shape.lane_of(0, 0, ids[row] as usize);
                let panel = || &self.words[panel * shape.panel_len()..][..shape.panel_len()];
                match shape.format {
                    Format::Floats(Dtype::F32) => floats::read_lane::<f32>(shape.lanes, panel(), lane, to),
                    Format::Floats(Dtype::Bf16) => floats::read_lane::<bf16>(shape.lanes, panel(), lane, to),
                    Format::Floats(Dtype::F16) => floats::read_lane::<f16>(shape.lanes, panel(), lane, to),
                    Format::Winograd => unreachable!("an embedding table is never packed for Winograd"),
                    Format::Fixed => fixed::read_lane(shape.lanes, panel(), lane, to),
                    Format::Compact => compact::read_lane(shape.lanes, panel(), lane, to),
                    Format::Integers(bits) => with_dots!(isa, |d| integers::read_lane(d, bits, panel(), lane, to)),
                    Format::Packed { .. } => {
                        with_simd!(isa, |s| self.packed.read_row(s, &self.words, ids[row] as usize, to))
                    }
                }
                to.iter_mut().zip(&self.factors).for_each(|(value, factor)| *value *= factor);
                to.iter_mut().for_each(|value| *value *= scale);
            }
        });
    }
}
