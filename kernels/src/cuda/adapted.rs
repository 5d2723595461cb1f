//! A matrix on the device, with the factors of its LoRA if it has one.

use std::rc::Rc;

use super::device::Device;
use super::operands::stride_for;
use super::params::Rows;
use super::{Matrix, Vector};
use crate::{Fusion, LoraWeights, Result, Tensor, WeightFormat, Weights};

pub type Adapted = crate::Adapted<Matrix, Lora>;

pub struct Lora {
    pub(super) shrink: Matrix,
    /// Its sums lie as the base's do, and so do the scales.
    pub(super) expand: Matrix,
    scales: Vector,
    pub(super) is_scaled: bool,
    /// The shifts, and as many ones to scale by when they are added.
    shifts: Option<[Vector; 2]>,
    pub(super) is_table: bool,
}

impl Lora {
    pub(super) fn new(device: &Rc<Device>, base: &Matrix, weights: &LoraWeights) -> Result<Self> {
        let (is_gated, is_table) = (base.fusion == Fusion::Gated, weights.is_table);
        let fits = weights.fits(base.biases(), base.inputs) && base.kind == weights.dtype.into();
        assert!(fits && !(is_gated && is_table), "adapt: the LoRA does not fit its base");
        let matrix = |parts: &[Tensor], fusion| {
            Matrix::new(device, Weights::new(parts, fusion, WeightFormat::Float(weights.dtype)))
        };
        let (all, width) = (weights.expand(), weights.scales.len() / if is_gated { 2 } else { 1 });
        let parts = Vec::from_iter((0..all.rows()).step_by(width).map(|first| all.select_rows(first..first + width)));
        let like_sums = |values: &[f32]| {
            let values = Tensor::new(values.to_vec(), width);
            Vector::new(device, &if is_gated { values.select_columns(0..stride_for(width)) } else { values }.into_f32())
        };
        let with_ones = |shifts: &Vec<f32>| Ok([like_sums(shifts)?, like_sums(&vec![1.0; shifts.len()])?]);
        Ok(Self {
            shrink: matrix(&[weights.shrink()], Fusion::Stacked)?,
            expand: matrix(&parts, base.fusion)?,
            scales: like_sums(&weights.scales)?,
            is_scaled: weights.is_scaled(),
            shifts: weights.shifts.as_ref().map(with_ones).transpose()?,
            is_table,
        })
    }

    pub(super) fn scales(&self) -> *const f32 {
        self.scales.values(self.expand.sums())
    }

    /// Its shifts as rows that all lie in one place, and the scales that leave a sum as it is.
    pub(super) fn shifts(&self) -> Option<(Rows, *const f32)> {
        let [shifts, ones] = self.shifts.as_ref()?.each_ref().map(|it| it.values(self.expand.sums()));
        Some((Rows::dense(shifts, 0), ones))
    }
}
