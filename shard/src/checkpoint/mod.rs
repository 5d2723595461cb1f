//! The tensors that a folder's weight files hold, known from their headers and read one at a time.

mod files;
mod safetensors;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use penstock_protocol::LoadError;

pub use self::files::WeightFiles;

pub(crate) struct Checkpoint {
    /// The file that errors speak of: the only one, or the index.
    pub(crate) name: String,
    pub(crate) tensors: BTreeMap<String, Stored>,
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) shape: Vec<usize>,
    /// A floating-point type that can be served, or the name of another.
    pub(crate) dtype: Result<DType, String>,
    file: Arc<File>,
    offset: u64,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let files = WeightFiles::in_folder(folder)?;
        let mut tensors = BTreeMap::new();
        for file in &files.parts {
            tensors.extend(safetensors::read_header(&folder.join(file))?);
        }
        Ok(Self { name: files.entry.to_owned(), tensors })
    }
}

impl Stored {
    /// It reads rather than maps the file: the data may be unaligned, and a mapping would count as a second copy.
    pub(crate) fn read(&self) -> candle_core::Result<Tensor> {
        match &self.dtype {
            Ok(DType::F16) => self.read_as::<f16>(),
            Ok(DType::BF16) => self.read_as::<bf16>(),
            Ok(DType::F32) => self.read_as::<f32>(),
            Ok(DType::F64) => self.read_as::<f64>(),
            other => candle_core::bail!("cannot read a tensor of type {other:?}"),
        }
    }

    fn read_as<T: Pod + WithDType>(&self) -> candle_core::Result<Tensor> {
        let mut values: Vec<T> = bytemuck::zeroed_vec(self.shape.iter().product());
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), self.offset)?;
        Tensor::from_vec(values, self.shape.as_slice(), &Device::Cpu)
    }

    /// Whether two tensors are copies of each other. One that cannot be read is a copy of none.
    pub(crate) fn same_as(&self, other: &Stored) -> bool {
        const CHUNK: usize = 1 << 18;
        let (Ok(dtype), true) = (&self.dtype, self.dtype == other.dtype && self.shape == other.shape) else {
            return false;
        };
        let len = self.shape.iter().product::<usize>() * dtype.size_in_bytes();
        let (mut ours, mut theirs) = (vec![0; CHUNK], vec![0; CHUNK]);
        (0..len).step_by(CHUNK).all(|start| {
            let count = CHUNK.min(len - start);
            let read = |from: &Stored, to: &mut [u8]| from.file.read_exact_at(to, from.offset + start as u64).is_ok();
            read(self, &mut ours[..count]) && read(other, &mut theirs[..count]) && ours == theirs
        })
    }
}
