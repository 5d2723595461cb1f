//! One tensor in a weight file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::Pod;
use penstock_ops::Tensor;
use safetensors::Dtype;

/// Whoever makes one has checked that its values lie within the file, and are no more than the file could hold.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub(crate) shape: Vec<usize>,
    /// A floating-point type that can be served, or the name of another.
    pub(crate) dtype: Result<Dtype, String>,
    pub(super) file: Arc<File>,
    /// The byte offset of its first value.
    pub(super) offset: u64,
    /// Its strides in values, unless it is contiguous. Torch saves a view as it is.
    pub(super) strides: Option<Vec<usize>>,
}

impl StoredTensor {
    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn value_bytes(&self) -> usize {
        self.dtype.as_ref().map_or(0, |dtype| dtype.bitsize() / 8)
    }

    /// The tensor of `shape` that begins at its `start`th value, if its values lie in order.
    pub(crate) fn subtensor(&self, start: usize, shape: &[usize]) -> Option<StoredTensor> {
        let offset = self.offset + (start * self.value_bytes()) as u64;
        let can_be_taken = self.strides.is_none() || shape == self.shape;
        can_be_taken.then(|| StoredTensor { shape: shape.to_vec(), offset, ..self.clone() })
    }

    /// One of the matrices that it stacks.
    pub(crate) fn matrix(&self, index: usize) -> StoredTensor {
        let stride = self.strides.as_ref().map_or(self.count() / self.shape[0], |strides| strides[0]);
        let offset = self.offset + (index * stride * self.value_bytes()) as u64;
        let strides = self.strides.as_ref().map(|strides| strides[1..].to_vec());
        StoredTensor { shape: self.shape[1..].to_vec(), offset, strides, ..self.clone() }
    }

    /// The same values with the last two dimensions swapped, if it is a stack of matrices.
    pub(crate) fn transposed(&self) -> Option<StoredTensor> {
        let &[count, rows, columns] = &self.shape[..] else { return None };
        let mut strides = self.strides.clone().unwrap_or_else(|| vec![rows.saturating_mul(columns), columns, 1]);
        strides.swap(1, 2);
        Some(StoredTensor { shape: vec![count, columns, rows], strides: Some(strides), ..self.clone() })
    }

    /// Slices a matrix to some rows and columns.
    pub(crate) fn window(&self, [rows, columns]: [Range<usize>; 2]) -> StoredTensor {
        let strides = self.strides.clone().unwrap_or_else(|| vec![self.shape[1], 1]);
        let first = rows.start * strides[0] + columns.start * strides[1];
        let offset = self.offset + (first * self.value_bytes()) as u64;
        let strides = (strides != [columns.len(), 1]).then_some(strides);
        StoredTensor { shape: vec![rows.len(), columns.len()], offset, strides, ..self.clone() }
    }

    /// It reads rather than maps the file: the data may be unaligned, and a mapping would count as a second copy.
    pub(crate) fn read(&self) -> io::Result<Tensor> {
        // A transposed view is much quicker to read in the order of the file.
        if let (Some(&[1, stride @ 2..=usize::MAX]), &[rows, columns]) = (self.strides.as_deref(), &self.shape[..]) {
            let saved = StoredTensor { shape: vec![columns, rows], strides: Some(vec![stride, 1]), ..self.clone() };
            return Ok(saved.read()?.transposed());
        }
        let columns = self.shape.iter().skip(1).product();
        match &self.dtype {
            Ok(Dtype::F16) => Ok(Tensor::from_f16(self.read_as()?, columns)),
            Ok(Dtype::BF16) => Ok(Tensor::from_bf16(self.read_as()?, columns)),
            Ok(Dtype::F32) => Ok(Tensor::new(self.read_as()?, columns)),
            Ok(Dtype::F64) => {
                Ok(Tensor::new(self.read_as::<f64>()?.into_iter().map(|it| it as f32).collect(), columns))
            }
            other => Err(io::Error::other(format!("cannot read a tensor of type {other:?}"))),
        }
    }

    /// Its values, if they are int64 and can be read.
    pub(crate) fn read_integers(&self) -> Option<Vec<i64>> {
        matches!(self.dtype.as_ref().map_err(String::as_str), Err("I64" | "Long")).then(|| self.read_as().ok())?
    }

    fn read_as<T: Pod>(&self) -> io::Result<Vec<T>> {
        if let (Some(&[stride, 1]), &[_, columns]) = (self.strides.as_deref(), &self.shape[..]) {
            return self.read_rows(columns, stride);
        }
        let place = |strides: &[usize], mut index: usize| {
            let steps = self.shape.iter().zip(strides).rev().map(|(&size, stride)| {
                let step = index % size * stride;
                index /= size;
                step
            });
            steps.sum::<usize>()
        };
        let span = self.strides.as_ref().map_or(self.count(), |strides| place(strides, self.count() - 1) + 1);
        let mut values: Vec<T> = bytemuck::zeroed_vec(span);
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), self.offset)?;
        if let Some(strides) = &self.strides {
            values = (0..self.count()).map(|index| values[place(strides, index)]).collect();
        }
        Ok(values)
    }

    /// Reads rows of `columns` values that start `stride` values apart.
    fn read_rows<T: Pod>(&self, columns: usize, stride: usize) -> io::Result<Vec<T>> {
        // An expert's rows are short, and reading over so small a gap takes less time than another call.
        const GAP_BYTES: usize = 512;
        const RUN_ROWS: usize = 64;
        let run_rows = if stride.saturating_sub(columns) * size_of::<T>() <= GAP_BYTES { RUN_ROWS } else { 1 };
        let (mut values, mut run) = (Vec::with_capacity(self.count()), Vec::new());
        for first in (0..self.shape[0]).step_by(run_rows) {
            let rows = run_rows.min(self.shape[0] - first);
            run.resize((rows - 1) * stride + columns, T::zeroed());
            let offset = self.offset + (first * stride * size_of::<T>()) as u64;
            self.file.read_exact_at(bytemuck::cast_slice_mut(&mut run), offset)?;
            (0..rows).for_each(|row| values.extend_from_slice(&run[row * stride..][..columns]));
        }
        Ok(values)
    }

    /// As [`StoredTensor::same_as`], but for any strides. Masks and counters are never served, so only their shapes are
    /// compared.
    pub(crate) fn has_values_of(&self, other: &StoredTensor) -> bool {
        let values = |stored: &StoredTensor| stored.read().map(Tensor::into_f32);
        match (&self.strides, &other.strides) {
            _ if (&self.dtype, &self.shape) != (&other.dtype, &other.shape) => false,
            _ if self.dtype.is_err() => true,
            (None, None) => self.same_as(other),
            _ => matches!((values(self), values(other)), (Ok(ours), Ok(theirs)) if ours == theirs),
        }
    }

    /// Whether two tensors are copies of each other. One that cannot be read is a copy of none.
    pub(crate) fn same_as(&self, other: &StoredTensor) -> bool {
        const CHUNK: usize = 1 << 18;
        let alike = (&self.dtype, &self.shape, &self.strides) == (&other.dtype, &other.shape, &other.strides);
        if alike && Arc::ptr_eq(&self.file, &other.file) && self.offset == other.offset {
            return true;
        }
        let (Ok(_), true, None) = (&self.dtype, alike, &self.strides) else { return false };
        let (len, mut ours, mut theirs) = (self.count() * self.value_bytes(), vec![0; CHUNK], vec![0; CHUNK]);
        (0..len).step_by(CHUNK).all(|start| {
            let count = CHUNK.min(len - start);
            let read =
                |from: &StoredTensor, to: &mut [u8]| from.file.read_exact_at(to, from.offset + start as u64).is_ok();
            read(self, &mut ours[..count]) && read(other, &mut theirs[..count]) && ours == theirs
        })
    }
}
