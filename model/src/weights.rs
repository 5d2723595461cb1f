//! Reads the values of a model's slots, one slot at a time, so that loading never holds a second copy of the model.

use std::io;

use penstock_ops::{Dtype, Tensor};

use crate::model::Model;
use crate::random::Uniform;
use crate::spec::{MatrixSlot, Part, VectorSlot};

impl Model {
    /// Each part of the slot, as `[outputs, inputs]` in the float type of its format.
    pub fn read_matrix(&self, slot: &MatrixSlot) -> io::Result<Vec<Tensor>> {
        let dtype = self.format_of(slot).dtype();
        slot.parts.iter().map(|part| self.read(part, dtype, Uniform::matrix)).collect()
    }

    pub fn read_vector(&self, slot: &VectorSlot) -> io::Result<Vec<f32>> {
        let parts = slot.0.iter().map(|part| Ok(self.read(part, Dtype::F32, Uniform::vector)?.into_f32()));
        Ok(parts.collect::<io::Result<Vec<_>>>()?.concat())
    }

    fn read(&self, part: &Part, dtype: Dtype, random: fn(&Part, Dtype) -> Uniform) -> io::Result<Tensor> {
        match (&self.resolved, part.absent) {
            (Some(resolved), _) => resolved.read(part, dtype),
            (None, Some(constant)) if part.name.is_empty() => Ok(part.view(constant.make(&part.shape))),
            (None, _) => {
                let unstacked = part.unstacked();
                let part = unstacked.as_ref().map_or(part, |(_, own)| own);
                Ok(part.view(random(part, dtype).make()))
            }
        }
    }
}
