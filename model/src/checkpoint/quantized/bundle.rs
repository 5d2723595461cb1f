//! Makes one weight of the tensors that it was saved as.

use std::sync::Arc;

use super::members::{Fault, Members};
use super::rows::Shape;
use super::settings::{Layout, Settings};
use super::{awq, bitsandbytes, gptq, scaled};
use crate::checkpoint::StoredTensor;

pub(crate) struct Bundle {
    pub(super) members: Members,
    pub(super) settings: Arc<Settings>,
}

impl Layout {
    /// The tensors that may be saved beside a weight's codes.
    pub(super) fn roles(self) -> &'static [&'static str] {
        match self {
            Layout::Gptq(_) | Layout::Awq => gptq::ROLES,
            Layout::Bitsandbytes => bitsandbytes::ROLES,
            Layout::Scaled => scaled::ROLES,
        }
    }
}

impl Bundle {
    /// The weight, if its tensors fit `shape`, which is `[inputs, outputs]` or a stack of those if `is_transposed`.
    pub(crate) fn assemble(&self, shape: &[usize], is_transposed: bool) -> Result<StoredTensor, Fault> {
        let (Self { members, settings }, mut shape) = (self, shape.to_vec());
        let rank = shape.len();
        if !(2..=3).contains(&rank) {
            return Err(members.codes.misfit(format!("is quantized, where config.json implies floats of {shape:?}")));
        }
        if is_transposed {
            shape.swap(rank - 2, rank - 1);
        }
        // Every tool turns a Conv1D into a linear layer, while stacked experts stay as the model has them.
        let stacked = (rank == 3).then_some(shape[0]);
        let dimensions = Shape {
            stacked,
            rows: shape[rank - 2],
            columns: shape[rank - 1],
            is_transposed: is_transposed && rank == 3,
        };
        let reader = match settings.layout {
            Layout::Gptq(zeros) => gptq::reader(members, settings, dimensions, zeros),
            Layout::Awq => awq::reader(members, settings, dimensions),
            Layout::Bitsandbytes => bitsandbytes::reader(members, dimensions),
            Layout::Scaled => scaled::reader(members, settings, dimensions),
        }?;
        let weight = StoredTensor::quantized(shape, Arc::new(reader));
        Ok(weight.transposed().filter(|_| is_transposed).unwrap_or(weight))
    }
}
