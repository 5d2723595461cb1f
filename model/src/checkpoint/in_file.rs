//! A tensor whose values lie in a weight file as they are, perhaps with strides.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::Pod;
use penstock_ops::{Codes, Tensor};
use safetensors::Dtype;

/// Whoever makes one has checked that its values lie within the file, and are no more than the file could hold.
#[derive(Clone)]
pub(crate) struct InFile {
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: Dtype,
    pub(crate) file: Arc<File>,
    /// The byte offset of its first value.
    pub(crate) offset: u64,
    /// Its strides in values, unless it is contiguous. Torch saves a view as it is.
    pub(crate) strides: Option<Vec<usize>>,
}

impl InFile {
    pub(super) fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn value_bytes(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    fn all_strides(&self) -> Vec<usize> {
        let after = |index: usize| self.shape[index + 1..].iter().fold(1, |count, &size| size.saturating_mul(count));
        self.strides.clone().unwrap_or_else(|| (0..self.shape.len()).map(after).collect())
    }

    fn view(&self, first: usize, shape: Vec<usize>, strides: Vec<usize>) -> Self {
        let offset = self.offset + (first * self.value_bytes()) as u64;
        let contiguous = Self { shape, offset, strides: None, ..self.clone() };
        Self { strides: (strides != contiguous.all_strides()).then_some(strides), ..contiguous }
    }

    /// The tensor of `shape` that begins at its `start`th value, if its values lie in order.
    pub(super) fn subtensor(&self, start: usize, shape: &[usize]) -> Option<Self> {
        let offset = self.offset + (start * self.value_bytes()) as u64;
        let can_be_taken = self.strides.is_none() || shape == self.shape;
        can_be_taken.then(|| Self { shape: shape.to_vec(), offset, ..self.clone() })
    }

    /// The same tensor in `shape`, if that differs from its own only by dimensions of size one.
    pub(super) fn with_shape(&self, shape: &[usize]) -> Option<Self> {
        let mut own = self.shape.iter().zip(self.all_strides()).filter(|it| *it.0 != 1);
        let stride_of = |size: &usize| if *size == 1 { Some(1) } else { Some(own.next().filter(|it| it.0 == size)?.1) };
        let strides = shape.iter().map(stride_of).collect::<Option<Vec<_>>>().filter(|_| own.next().is_none())?;
        Some(Self { shape: shape.to_vec(), strides: self.strides.as_ref().map(|_| strides), ..self.clone() })
    }

    /// Its bytes as one row, if its values lie in order.
    pub(super) fn as_bytes(&self) -> Option<Self> {
        let shape = vec![1, self.count() * self.value_bytes()];
        self.strides.is_none().then(|| Self { shape, dtype: Dtype::U8, ..self.clone() })
    }

    /// One of the matrices that it stacks.
    pub(super) fn matrix(&self, index: usize) -> Self {
        let strides = self.all_strides();
        self.view(index * strides[0], self.shape[1..].to_vec(), strides[1..].to_vec())
    }

    /// The same values with the last two dimensions swapped.
    pub(super) fn transposed(&self) -> Self {
        let (mut shape, mut strides, last) = (self.shape.clone(), self.all_strides(), self.shape.len() - 1);
        shape.swap(last - 1, last);
        strides.swap(last - 1, last);
        self.view(0, shape, strides)
    }

    /// Slices a matrix to some rows and columns.
    pub(super) fn window(&self, [rows, columns]: [Range<usize>; 2]) -> Self {
        let strides = self.all_strides();
        self.view(rows.start * strides[0] + columns.start * strides[1], vec![rows.len(), columns.len()], strides)
    }

    pub(super) fn rows(&self, rows: Range<usize>) -> Self {
        self.window([rows, 0..self.shape[1]])
    }

    /// It reads rather than maps the file: the data may be unaligned, and a mapping would count as a second copy. The
    /// small types that scales and zero points have are read as float32.
    pub(super) fn read(&self) -> io::Result<Tensor> {
        if let Some(&[1, 2..=usize::MAX]) = self.strides.as_deref() {
            // A tensor's own transposition is built for speed.
            return Ok(self.transposed().read()?.transposed());
        }
        let columns = self.shape.iter().skip(1).product();
        let of_bytes = |value: fn(u8) -> f32| {
            let values: [f32; 256] = std::array::from_fn(|byte| value(byte as u8));
            Ok(Tensor::new(self.read_as::<u8>()?.into_iter().map(|byte| values[usize::from(byte)]).collect(), columns))
        };
        match self.dtype {
            Dtype::F16 => Ok(Tensor::from_f16(self.read_as()?, columns)),
            Dtype::BF16 => Ok(Tensor::from_bf16(self.read_as()?, columns)),
            Dtype::F32 => Ok(Tensor::new(self.read_as()?, columns)),
            Dtype::F64 => Ok(Tensor::new(self.read_as::<f64>()?.into_iter().map(|it| it as f32).collect(), columns)),
            Dtype::F8_E4M3 => of_bytes(|byte| Codes::E4m3.level(byte)),
            Dtype::F8_E8M0 => of_bytes(|byte| (f64::from(byte) - 127.0).exp2() as f32),
            Dtype::I8 => of_bytes(|byte| (byte as i8).into()),
            other => Err(io::Error::other(format!("cannot read a tensor of type {other}"))),
        }
    }

    /// The bytes of a tensor of bytes or of 32-bit words.
    pub(super) fn read_bytes(&self) -> io::Result<Vec<u8>> {
        match self.value_bytes() {
            1 => self.read_as(),
            _ => self.read_as::<[u8; 4]>().map(Vec::into_flattened),
        }
    }

    /// `T` has the size of its type.
    pub(super) fn read_as<T: Pod>(&self) -> io::Result<Vec<T>> {
        match (self.strides.as_deref(), &self.shape[..]) {
            (Some(&[stride, 1]), &[_, columns]) => return self.read_rows(columns, stride),
            // A transposed view is much quicker to read in the order of the file.
            (Some(&[1, _]), &[rows, _]) => return Ok(transpose(&self.transposed().read_as()?, rows)),
            _ => {}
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

    /// As [`InFile::same_as`], but for any strides.
    pub(super) fn has_values_of(&self, other: &Self) -> bool {
        let values = |tensor: &Self| tensor.read().map(Tensor::into_f32);
        match (&self.strides, &other.strides) {
            // Masks and counters are never served.
            _ if matches!(self.dtype, Dtype::BOOL | Dtype::I64) => true,
            (None, None) => self.same_as(other),
            _ => values(self).ok() == values(other).ok(),
        }
    }

    /// Whether two tensors are copies of each other. One that cannot be read is a copy of none.
    pub(super) fn same_as(&self, other: &Self) -> bool {
        const CHUNK: usize = 1 << 18;
        let alike = (self.dtype, &self.shape, &self.strides) == (other.dtype, &other.shape, &other.strides);
        if alike && Arc::ptr_eq(&self.file, &other.file) && self.offset == other.offset {
            return true;
        }
        let (true, None) = (alike, &self.strides) else { return false };
        let (len, mut ours, mut theirs) = (self.count() * self.value_bytes(), vec![0; CHUNK], vec![0; CHUNK]);
        (0..len).step_by(CHUNK).all(|start| {
            let count = CHUNK.min(len - start);
            let read = |from: &Self, to: &mut [u8]| from.file.read_exact_at(to, from.offset + start as u64).is_ok();
            read(self, &mut ours[..count]) && read(other, &mut theirs[..count]) && ours == theirs
        })
    }
}

/// Transposes a matrix that has so many `columns`.
pub(super) fn transpose<T: Pod>(values: &[T], columns: usize) -> Vec<T> {
    // So many rows are read side by side that each write fills whole cache lines.
    const BAND: usize = 64;
    let mut transposed = bytemuck::zeroed_vec(values.len());
    for (band, from) in values.chunks(BAND * columns).enumerate() {
        for (column, to) in transposed.chunks_mut(values.len() / columns).enumerate() {
            to[band * BAND..].iter_mut().zip(from.chunks(columns)).for_each(|(to, row)| *to = row[column]);
        }
    }
    transposed
}
