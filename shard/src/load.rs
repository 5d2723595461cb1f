//! Fills a spec's slots with a back end's weights, holding one slot's tensors at a time.

use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use penstock_kernels::{Backend, Error, Result};

use crate::Model;
use crate::spec::{Fill, MatrixSlot, Network, Part, VectorSlot};

/// Tied slots share one.
pub(crate) type Matrix<B> = Rc<<B as Backend>::Matrix>;

pub(crate) fn load<B: Backend>(backend: &B, model: &Model) -> Result<Network<Matrix<B>, B::Vector>> {
    let mut loader = Loader { backend, model, weights: model.var_builder(), loaded: Vec::new() };
    backend.step(|| model.spec.network.fill(&mut loader))
}

struct Loader<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    weights: VarBuilder<'static>,
    loaded: Vec<(MatrixSlot, Matrix<B>)>,
}

impl<B: Backend> Loader<'_, B> {
    fn tensor(&self, part: &Part, dtype: DType) -> Result<Tensor> {
        let stored = match part.zero_if_missing && !self.weights.contains_tensor(&part.name) {
            true => Tensor::zeros(part.shape.as_slice(), dtype, &Device::Cpu)?,
            false => self.weights.get_with_hints_dtype(part.shape.as_slice(), &part.name, Default::default(), dtype)?,
        };
        Ok(part.view(stored)?)
    }
}

impl<B: Backend> Fill for Loader<'_, B> {
    type Matrix = Matrix<B>;
    type Vector = B::Vector;
    type Error = Error;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<Matrix<B>> {
        let (stored, dtype) = (self.model.as_stored(slot), self.model.dtype_of(slot));
        if let Some((_, matrix)) = self.loaded.iter().find(|(other, _)| *other == stored) {
            return Ok(matrix.clone());
        }
        let parts = slot.parts.iter().map(|part| self.tensor(part, dtype.into())).collect::<Result<Vec<_>>>()?;
        let matrix = Rc::new(self.backend.matrix(&parts, slot.fusion, dtype)?);
        self.loaded.push((stored, matrix.clone()));
        Ok(matrix)
    }

    fn vector(&mut self, slot: &VectorSlot) -> Result<B::Vector> {
        let parts = slot.0.iter().map(|part| Ok(self.tensor(part, DType::F32)?.flatten_all()?));
        self.backend.vector(&Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    }
}
