//! A LoRA, merged into a copy of its base that nothing rounds again.

use super::math::{Matrix, Rows, dot};
use crate::{LoraWeights, Tensor};

pub type Adapted = crate::Adapted<Matrix, Matrix>;

pub(super) fn merge(base: &Matrix, lora: &LoraWeights) -> Matrix {
    assert!(lora.fits(base.rows.len(), base.rows[0].len()), "adapt: the LoRA does not fit its base");
    let rows_of = |factor: Tensor| -> Rows {
        factor.to_dtype(lora.dtype).into_f32().chunks(lora.rank()).map(<[f32]>::to_vec).collect()
    };
    let (by_output, by_input) = (rows_of(lora.b.clone()), rows_of(lora.a.transposed()));
    let weight = |output: usize, input: usize| {
        let sum = f64::from(base.rows[output][input]) + dot(&by_output[output], &by_input[input]);
        (sum * f64::from(lora.scales[if lora.is_table { input } else { output }])) as f32
    };
    let row = |output| (0..by_input.len()).map(|input| weight(output, input)).collect();
    Matrix { rows: (0..by_output.len()).map(row).collect(), fusion: base.fusion, shifts: lora.shifts.clone() }
}

impl Adapted {
    /// Calls `work` with the weights that this `row` has.
    pub(super) fn for_row<R>(&self, row: usize, work: impl FnOnce(&Matrix) -> R) -> R {
        work(self.lora_of(row).as_deref().unwrap_or(self))
    }
}
