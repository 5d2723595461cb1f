//! Fills a spec's slots with a back end's weights, holding one slot's tensors at a time.

use std::collections::HashMap;
use std::rc::Rc;

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use penstock_kernels::{Backend, Error, Result};
use penstock_model::spec::{Fill, MatrixSlot, Network, Part, VectorSlot};
use penstock_model::{Model, random};

/// Tied slots share one.
pub(crate) type Matrix<B> = Rc<<B as Backend>::Matrix>;

pub(crate) fn load<B: Backend>(backend: &B, model: &Model) -> Result<Network<Matrix<B>, B::Vector>> {
    let mut loader = Loader { backend, model, weights: model.var_builder(), shared: HashMap::new() };
    backend.step(|| model.spec.network.fill(&mut loader))
}

struct Loader<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    weights: VarBuilder<'static>,
    shared: HashMap<&'a str, Matrix<B>>,
}

impl<B: Backend> Loader<'_, B> {
    fn tensor(&self, part: &Part, dtype: DType) -> Result<Tensor> {
        if let Some(((window, rest), stored)) = part.window().zip(self.model.resolved.plain(&part.name)) {
            return Ok(rest.view(stored.window(window).read()?.to_dtype(dtype)?)?);
        }
        let stored = match part.absent.filter(|_| !self.weights.contains_tensor(&part.name)) {
            Some(absent) => absent.make(&part.shape)?,
            None => self.weights.get_with_hints_dtype(part.shape.as_slice(), &part.name, Default::default(), dtype)?,
        };
        Ok(part.view(stored)?)
    }

    fn values(&self, slot: &VectorSlot) -> Result<Tensor> {
        let tensor = |part: &Part| match self.model.is_random {
            true => Ok(part.view(random::vector_part(part)?)?),
            false => self.tensor(part, DType::F32),
        };
        let parts = slot.0.iter().map(|part| Ok(tensor(part)?.flatten_all()?));
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    }
}

impl<B: Backend> Fill for Loader<'_, B> {
    type Matrix = Matrix<B>;
    type Vector = B::Vector;
    type Error = Error;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<Matrix<B>> {
        let (twin, dtype) = (self.model.shared_as(slot), self.model.dtype_of(slot));
        if let Some(matrix) = twin.and_then(|twin| self.shared.get(twin)) {
            return Ok(matrix.clone());
        }
        let tensor = |part: &Part| match self.model.is_random {
            true => Ok(part.view(random::matrix_part(part, dtype.into())?)?),
            false => self.tensor(part, dtype.into()),
        };
        let parts = slot.parts.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let last_norm = self.model.spec.network.main.final_norm.as_ref().filter(|_| self.model.is_head(slot));
        let matrix = Rc::new(match (self.model.bits_of(slot), last_norm) {
            (Some(_), Some(norm)) => self.backend.quantized_head(&parts, dtype, &self.values(&norm.weight)?)?,
            (Some(bits), None) => self.backend.quantized(&parts, slot.fusion, dtype, bits)?,
            (None, _) if self.model.is_even_layer(slot) => self.backend.layer_matrix(&parts, slot.fusion, dtype)?,
            (None, _) => self.backend.matrix(&parts, slot.fusion, dtype)?,
        });
        self.shared.extend(twin.map(|twin| (twin, matrix.clone())));
        Ok(matrix)
    }

    fn vector(&mut self, slot: &VectorSlot) -> Result<B::Vector> {
        self.backend.vector(&self.values(slot)?)
    }
}
