//! A matrix on the device, with the factors of its LoRA if it has one.

use std::rc::Rc;

use super::device::Device;
use super::operands::stride_for;
use super::{Matrix, Vector};
use crate::{Fusion, LoraWeights, Result, Tensor, WeightFormat, Weights};

pub type Adapted = crate::Adapted<Matrix, Lora>;

pub struct Lora {
    pub(super) shrink: Matrix,
    /// Its sums lie as the base's do, and so do the scales.
    pub(super) expand: Matrix,
    scales: Vector,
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
        let scales = Tensor::new(weights.scales.clone(), width);
        let scales = if is_gated { scales.select_columns(0..stride_for(width)) } else { scales };
        Ok(Self {
            shrink: matrix(&[weights.shrink()], Fusion::Stacked)?,
            expand: matrix(&parts, base.fusion)?,
            scales: Vector::new(device, &scales.into_f32())?,
            is_table,
        })
    }

    pub(super) fn scales(&self) -> *const f32 {
        self.scales.values(self.expand.sums())
    }
}
