//! A checkpoint's tensors as slices on the host.

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use half::{bf16, f16};

use crate::Result;

pub(super) fn on_host(part: &Tensor, dtype: DType) -> Result<Tensor> {
    Ok(part.to_device(&Device::Cpu)?.to_dtype(dtype)?.contiguous()?)
}

/// A borrowed slice of a tensor's values, in their own type.
#[derive(Clone, Copy)]
pub(super) enum Values<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

impl Values<'_> {
    /// `part` came from [`on_host`].
    pub(super) fn of<R>(part: &Tensor, work: impl FnOnce(Values) -> R) -> R {
        let (storage, layout) = part.storage_and_layout();
        let all = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => Values::F32(values),
            Storage::Cpu(CpuStorage::BF16(values)) => Values::Bf16(values),
            Storage::Cpu(CpuStorage::F16(values)) => Values::F16(values),
            _ => unreachable!("the part was moved to the CPU, as floats"),
        };
        work(all.between(layout.start_offset(), layout.start_offset() + part.elem_count()))
    }

    pub(super) fn between(self, start: usize, end: usize) -> Self {
        match self {
            Values::F32(values) => Values::F32(&values[start..end]),
            Values::Bf16(values) => Values::Bf16(&values[start..end]),
            Values::F16(values) => Values::F16(&values[start..end]),
        }
    }

    pub(super) fn len(self) -> usize {
        match self {
            Values::F32(values) => values.len(),
            Values::Bf16(values) => values.len(),
            Values::F16(values) => values.len(),
        }
    }

    #[inline(always)]
    pub(super) fn widen(self, start: usize, to: &mut [f32]) {
        match self.between(start, start + to.len()) {
            Values::F32(values) => to.copy_from_slice(values),
            Values::F16(values) => half::slice::HalfFloatSliceExt::convert_to_f32_slice(values, to),
            Values::Bf16(values) => {
                for (to, value) in to.iter_mut().zip(values) {
                    *to = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
        }
    }
}
