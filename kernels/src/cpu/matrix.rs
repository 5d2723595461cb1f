//! Weights, packed once so that the matmul reads them in order.
//!
//! A *panel* holds one vector's worth of outputs for every input, two inputs at a time. A gated matrix alternates the
//! panels of its gate with those of its other part.

use bytemuck::Pod;
use candle_core::{Storage, Tensor, WithDType};
use half::{bf16, f16};

use super::memory::{Arena, Buffer, Region, Shared};
use super::simd::Simd;
use super::team::Team;
use crate::{Dtype, Fusion, NO_ROW, Result};

/// A type that weights are stored in.
pub(crate) trait Weight: Pod + WithDType + Into<f32> {
    /// Where a lane's weight for the first (`which` 0) or second input sits among the `2 * lanes` of a pair.
    #[inline(always)]
    fn place(lanes: usize, lane: usize, which: usize) -> usize {
        which * lanes + lane
    }

    /// # Safety
    /// `pair` is readable for `2 * LANES` values, and `which` is 0 or 1.
    unsafe fn load<S: Simd>(s: S, pair: *const Self, which: usize) -> S::V;
}

impl Weight for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const f32, which: usize) -> S::V {
        // SAFETY: within the caller's `2 * LANES` values.
        unsafe { s.load(pair.add(which * S::LANES)) }
    }
}

impl Weight for f16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const f16, which: usize) -> S::V {
        // SAFETY: within the caller's `2 * LANES` values.
        unsafe { s.load_f16(pair.add(which * S::LANES)) }
    }
}

impl Weight for bf16 {
    /// Both of a lane's weights share 32 bits, so one shift or mask widens a whole vector.
    #[inline(always)]
    fn place(_: usize, lane: usize, which: usize) -> usize {
        2 * lane + which
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const bf16, which: usize) -> S::V {
        // SAFETY: the caller's promise is the same.
        unsafe { s.load_bf16_of_pairs(pair, which) }
    }
}

pub(crate) enum Panels {
    F32(Region<f32>),
    Bf16(Region<bf16>),
    F16(Region<f16>),
}

/// Evaluates `$body` with `$values` bound to the panels as a slice of their own type.
macro_rules! with_panels {
    ($matrix:expr, |$values:ident| $body:expr) => {
        match &$matrix.panels {
            $crate::cpu::matrix::Panels::F32($values) => $body,
            $crate::cpu::matrix::Panels::Bf16($values) => $body,
            $crate::cpu::matrix::Panels::F16($values) => $body,
        }
    };
}
pub(crate) use with_panels;

pub struct Matrix {
    pub(crate) panels: Panels,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// Of a gated matrix, those of one part.
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    pub(crate) fusion: Fusion,
    pub(crate) lanes: usize,
}

impl Shape {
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

    /// The inputs, padded with zeros to whole pairs.
    pub(crate) fn depth(&self) -> usize {
        self.inputs.next_multiple_of(2)
    }

    pub(crate) fn panel_len(&self) -> usize {
        self.depth() * self.lanes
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
    pub(crate) fn pack(
        team: &Team,
        arena: &mut Arena,
        lanes: usize,
        parts: &[Tensor],
        fusion: Fusion,
        dtype: Dtype,
    ) -> Result<Self> {
        let dims = parts.iter().map(Tensor::dims2).collect::<candle_core::Result<Vec<_>>>()?;
        let (first_outputs, inputs) = dims[0];
        assert!(inputs > 0 && dims.iter().all(|part| part.1 == inputs), "fused parts must read one input");
        let outputs = match fusion {
            Fusion::Stacked => dims.iter().map(|part| part.0).sum(),
            Fusion::Gated => {
                assert!(dims.len() == 2 && dims[0] == dims[1], "a gated matrix has two parts of one shape");
                first_outputs
            }
        };
        let shape = Shape { outputs, inputs, fusion, lanes };
        let panels = match dtype {
            Dtype::F32 => Panels::F32(pack_as(team, arena, shape, parts)?),
            Dtype::Bf16 => Panels::Bf16(pack_as(team, arena, shape, parts)?),
            Dtype::F16 => Panels::F16(pack_as(team, arena, shape, parts)?),
        };
        Ok(Self { panels, shape })
    }

    /// Reads rows back out of the panels, so that a tied embedding and head are one copy.
    pub(crate) fn embed(&self, team: &Team, ids: &[u32], scale: f32, output: &mut Buffer) {
        let shape = self.shape;
        assert_eq!(shape.fusion, Fusion::Stacked, "a gated matrix is no table");
        assert!(ids.iter().all(|&id| id == NO_ROW || (id as usize) < shape.outputs), "an id lies past the table");
        output.reshape(ids.len(), shape.inputs);
        let output = output.share();
        team.run_rows(ids.len(), shape.panel_len(), |rows| {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let to = unsafe { output.part(row, 0..shape.inputs) };
                match ids[row] {
                    NO_ROW => to.fill(0.0),
                    id => with_panels!(self, |panels| unpack_row(panels, shape, id as usize, scale, to)),
                }
            }
        });
    }
}

fn unpack_row<W: Weight>(panels: &[W], shape: Shape, row: usize, scale: f32, to: &mut [f32]) {
    let (panel, lane) = shape.lane_of(0, 0, row);
    let pairs = panels[panel * shape.panel_len()..].chunks_exact(2 * shape.lanes);
    for (two, pair) in to.chunks_mut(2).zip(pairs) {
        for (which, value) in two.iter_mut().enumerate() {
            *value = pair[W::place(shape.lanes, lane, which)].into() * scale;
        }
    }
}

fn pack_as<W: Weight>(team: &Team, arena: &mut Arena, shape: Shape, parts: &[Tensor]) -> Result<Region<W>> {
    let mut panels = arena.take::<W>(shape.panels() * shape.panel_len())?;
    let mut before = 0;
    for (index, part) in parts.iter().enumerate() {
        let part = part.to_device(&candle_core::Device::Cpu)?.to_dtype(W::DTYPE)?.contiguous()?;
        let (storage, layout) = part.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else { unreachable!("the part was moved to the CPU") };
        let values = &storage.as_slice::<W>()?[layout.start_offset()..][..part.elem_count()];
        let rows = values.len() / shape.inputs;

        // A stacked part may begin in the middle of a panel.
        let skipped = shape.lane_of(index, before, 0).1;
        let shared = Shared::new(&mut panels);
        team.run_rows((skipped + rows).div_ceil(shape.lanes), shape.panel_len(), |groups| {
            for group in groups {
                let first = (group * shape.lanes).saturating_sub(skipped);
                let end = ((group + 1) * shape.lanes - skipped).min(rows);
                let (panel, lane) = shape.lane_of(index, before, first);
                // SAFETY: each group of rows has a panel of its own, and `run_rows` gives it to one task.
                let panel = unsafe { shared.part(panel * shape.panel_len(), shape.panel_len()) };
                fill_panel(panel, shape, lane, &values[first * shape.inputs..end * shape.inputs]);
            }
        });
        before += rows;
    }
    Ok(panels)
}

fn fill_panel<W: Weight>(panel: &mut [W], shape: Shape, first_lane: usize, rows: &[W]) {
    // A stretch of the panel this long stays in the first-level cache while each row is written into it.
    const STRETCH: usize = 128;
    for (index, stretch) in panel.chunks_mut(STRETCH * shape.lanes).enumerate() {
        for (lane, row) in (first_lane..).zip(rows.chunks_exact(shape.inputs)) {
            let [first, second] = [0, 1].map(|which| W::place(shape.lanes, lane, which));
            for (pair, two) in stretch.chunks_exact_mut(2 * shape.lanes).zip(row[index * STRETCH..].chunks(2)) {
                pair[first] = two[0];
                pair[second] = two.get(1).copied().unwrap_or_else(W::zeroed);
            }
        }
    }
}
