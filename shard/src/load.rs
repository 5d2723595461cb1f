//! Fills a spec's slots with a back end's weights, holding one slot's tensors at a time.

use std::collections::HashMap;
use std::sync::Arc;

use penstock_kernels::{Backend, Error, Result, Weights};
use penstock_model::Model;
use penstock_model::spec::{BORROWED, Fill, MatrixSlot, Network, Role, Tower, VectorSlot};

use crate::adapters::Adapters;

/// Tied slots share one.
pub(crate) type Matrix<B> = Arc<<B as Backend>::Matrix>;

/// The weights, and what lets adapters change them.
pub(crate) type Loaded<B> = (Network<Matrix<B>, <B as Backend>::Vector>, Adapters<B>);

/// A draft head's borrowed matrices are those of `served`.
pub(crate) fn load<B: Backend>(
    backend: &B,
    model: &Model,
    served: Option<&Network<Matrix<B>, B::Vector>>,
) -> Result<Loaded<B>> {
    let lent = served.and_then(|it| Some([it.main.embedding.tokens.clone(), it.head.tokens()?.weights.clone()]));
    let shared = BORROWED.into_iter().zip(lent.into_iter().flatten()).collect();
    let mut loader = Loader { backend, model, shared, adapters: served.is_none().then(Adapters::default) };
    Ok((model.spec.network.fill(&mut loader)?, loader.adapters.unwrap_or_default()))
}

pub(crate) fn load_tower<B: Backend>(
    backend: &B,
    model: &Model,
    tower: &Tower<MatrixSlot, VectorSlot>,
) -> Result<Tower<Matrix<B>, B::Vector>> {
    tower.fill(&mut Loader { backend, model, shared: HashMap::new(), adapters: None })
}

struct Loader<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    shared: HashMap<&'a str, Matrix<B>>,
    /// A draft head and a vision tower take none.
    adapters: Option<Adapters<B>>,
}

impl<B: Backend> Loader<'_, B> {
    /// The slot's matrix, without a LoRA that is not merged into it.
    fn base(&mut self, slot: &MatrixSlot) -> Result<Matrix<B>> {
        let (model, twin) = (self.model, self.model.shared_as(slot));
        if let Some(matrix) = twin.and_then(|twin| self.shared.get(twin)) {
            return Ok(matrix.clone());
        }
        let parts = model.read_matrix(slot).map_err(Error::Read)?;
        let main = &model.spec.network.main;
        let norm =
            main.final_norm.as_ref().filter(|_| slot.role == Role::LmHead && main.embedding.projections.is_none());
        let norm_weight = norm.map(|norm| model.read_vector(&norm.weight)).transpose().map_err(Error::Read)?;
        let weights = Weights::new(&parts, slot.fusion, model.format_of(slot));
        let (norm_weight, takes_fp8_inputs) = (norm_weight.as_deref(), model.takes_fp8_inputs(slot));
        let matrix = Arc::new(self.backend.matrix(Weights { norm_weight, takes_fp8_inputs, ..weights })?);
        self.shared.extend(twin.map(|twin| (twin, matrix.clone())));
        Ok(matrix)
    }
}

impl<B: Backend> Fill for Loader<'_, B> {
    type Matrix = Matrix<B>;
    type Vector = B::Vector;
    type Error = Error;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<Matrix<B>> {
        let base = self.base(slot)?;
        match (self.model.read_lora(slot).map_err(Error::Read)?, &mut self.adapters) {
            // A model that is itself an adapter is never served with others.
            (Some(lora), _) => self.backend.adapt(&base, &lora).map(Arc::new),
            (None, Some(adapters)) => Ok(adapters.add_site(self.backend, base)),
            (None, None) => Ok(base),
        }
    }

    fn vector(&mut self, slot: &VectorSlot) -> Result<B::Vector> {
        self.backend.vector(&self.model.read_vector(slot).map_err(Error::Read)?)
    }

    fn scalar(&mut self, slot: &VectorSlot) -> Result<f32> {
        Ok(self.model.read_vector(slot).map_err(Error::Read)?[0])
    }
}
