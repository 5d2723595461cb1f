//! Makes one weight of the tensors that it was saved as.

use std::io;
use std::sync::Arc;

use penstock_ops::Tensor;
use safetensors::Dtype;

use super::members::{ACTIVATION_SCALES, Fault, Members};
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
        let weight = if self.is_expanded() { divided(weight, members, dimensions.columns)? } else { weight };
        Ok(weight.transposed().filter(|_| is_transposed).unwrap_or(weight))
    }

    /// Whether its inputs have scales of their own, so that it is held as floats.
    pub(crate) fn is_expanded(&self) -> bool {
        self.members.get(ACTIVATION_SCALES).is_some()
    }
}

fn divided(weight: StoredTensor, members: &Members, columns: usize) -> Result<StoredTensor, Fault> {
    let divisors = members.require(ACTIVATION_SCALES)?.of_floats()?.shaped(&[columns])?;
    let mut divided = StoredTensor::computed(weight.shape.clone(), move || -> io::Result<Tensor> {
        let (mut values, divisors) = (weight.read()?.into_f32(), divisors.read_scales()?);
        values.iter_mut().zip(divisors.iter().cycle()).for_each(|(value, divisor)| *value /= divisor);
        Ok(Tensor::new(values, columns))
    });
    // AWQ computes in this type.
    divided.dtype = Ok(Dtype::F16);
    Ok(divided)
}
