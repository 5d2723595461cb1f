//! A matrix of floats on the host, on its way from a checkpoint to a back end.

use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    Bf16,
    F16,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// It is row-major, and a vector is one column. A clone shares its values.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    columns: usize,
}

#[derive(Clone)]
enum Storage {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

/// Makes a tensor of `$columns` from the values that `$body` gives, in the type of `$tensor`.
macro_rules! rearrange {
    ($tensor:expr, $columns:expr, |$values:ident| $body:expr) => {
        match $tensor.values() {
            Values::F32($values) => Tensor::new($body, $columns),
            Values::Bf16($values) => Tensor::from_bf16($body, $columns),
            Values::F16($values) => Tensor::from_f16($body, $columns),
        }
    };
}

impl Tensor {
    pub fn new(values: Vec<f32>, columns: usize) -> Self {
        Self::of(Storage::F32(values), columns)
    }

    pub fn from_bf16(values: Vec<bf16>, columns: usize) -> Self {
        Self::of(Storage::Bf16(values), columns)
    }

    pub fn from_f16(values: Vec<f16>, columns: usize) -> Self {
        Self::of(Storage::F16(values), columns)
    }

    fn of(storage: Storage, columns: usize) -> Self {
        let tensor = Self { storage: Arc::new(storage), columns };
        assert!(columns > 0 && tensor.values().count().is_multiple_of(columns), "a tensor's rows are whole");
        tensor
    }

    pub fn rows(&self) -> usize {
        self.values().count() / self.columns
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn values(&self) -> Values<'_> {
        match &*self.storage {
            Storage::F32(values) => Values::F32(values),
            Storage::Bf16(values) => Values::Bf16(values),
            Storage::F16(values) => Values::F16(values),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self.values() {
            Values::F32(values) => bytemuck::cast_slice(values),
            Values::Bf16(values) => bytemuck::cast_slice(values),
            Values::F16(values) => bytemuck::cast_slice(values),
        }
    }

    pub fn into_f32(self) -> Vec<f32> {
        match Arc::unwrap_or_clone(self.storage) {
            Storage::F32(values) => values,
            Storage::Bf16(values) => Values::Bf16(&values).to_f32(),
            Storage::F16(values) => Values::F16(&values).to_f32(),
        }
    }

    /// Rounds to the nearest value of `dtype`, with ties to even.
    pub fn to_dtype(&self, dtype: Dtype) -> Self {
        match (self.values(), dtype) {
            (Values::F32(_), Dtype::F32) | (Values::Bf16(_), Dtype::Bf16) | (Values::F16(_), Dtype::F16) => {
                self.clone()
            }
            (Values::F32(values), Dtype::Bf16) => Self::from_bf16(Vec::from_f32_slice(values), self.columns),
            (Values::F32(values), Dtype::F16) => Self::from_f16(Vec::from_f32_slice(values), self.columns),
            (narrow, _) => Self::new(narrow.to_f32(), self.columns).to_dtype(dtype),
        }
    }

    pub fn select_rows(&self, rows: impl Iterator<Item = usize>) -> Self {
        let columns = self.columns;
        rearrange!(self, columns, |values| Vec::from_iter(rows.map(|row| &values[row * columns..][..columns])).concat())
    }

    /// Columns past its last are zeros.
    pub fn select_columns(&self, kept: Range<usize>) -> Self {
        if kept == (0..self.columns) {
            return self.clone();
        }
        let own = kept.start..kept.end.min(self.columns);
        rearrange!(self, kept.len(), |values| {
            let mut selected = bytemuck::zeroed_vec(self.rows() * kept.len());
            for (to, from) in selected.chunks_mut(kept.len()).zip(values.chunks(self.columns)) {
                to[..own.len()].copy_from_slice(&from[own.clone()]);
            }
            selected
        })
    }

    /// Its even columns, or with a `first` of one its odd ones.
    pub fn alternate_columns(&self, first: usize) -> Self {
        assert!(self.columns.is_multiple_of(2), "a tensor's columns come in pairs");
        rearrange!(self, self.columns / 2, |values| values.chunks_exact(2).map(|pair| pair[first]).collect())
    }

    pub fn transposed(&self) -> Self {
        // So many rows are read side by side that each write fills whole cache lines.
        const BAND: usize = 32;
        let (rows, columns) = (self.rows(), self.columns);
        rearrange!(self, rows, |values| {
            let mut transposed = bytemuck::zeroed_vec(values.len());
            for (band, from) in values.chunks(BAND * columns).enumerate() {
                for (column, to) in transposed.chunks_mut(rows).enumerate() {
                    to[band * BAND..].iter_mut().zip(from.chunks(columns)).for_each(|(to, row)| *to = row[column]);
                }
            }
            transposed
        })
    }

    /// Repeats its values until they fill the shape.
    pub fn tiled(&self, rows: usize, columns: usize) -> Self {
        rearrange!(self, columns, |values| {
            let mut tiled = values.repeat((rows * columns).div_ceil(values.len()));
            tiled.truncate(rows * columns);
            tiled
        })
    }
}

/// A run of a tensor's values.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

impl Values<'_> {
    #[inline]
    pub fn between(self, start: usize, end: usize) -> Self {
        match self {
            Values::F32(values) => Values::F32(&values[start..end]),
            Values::Bf16(values) => Values::Bf16(&values[start..end]),
            Values::F16(values) => Values::F16(&values[start..end]),
        }
    }

    #[inline]
    pub fn count(self) -> usize {
        match self {
            Values::F32(values) => values.len(),
            Values::Bf16(values) => values.len(),
            Values::F16(values) => values.len(),
        }
    }

    /// Fills `to` with the values from `start` on.
    #[inline(always)]
    pub fn widen(self, start: usize, to: &mut [f32]) {
        match self.between(start, start + to.len()) {
            Values::F32(values) => to.copy_from_slice(values),
            Values::F16(values) => values.convert_to_f32_slice(to),
            Values::Bf16(values) => {
                for (to, value) in to.iter_mut().zip(values) {
                    *to = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
        }
    }

    pub fn to_f32(self) -> Vec<f32> {
        let mut wide = vec![0.0; self.count()];
        self.widen(0, &mut wide);
        wide
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_and_columns_are_selected_padded_and_transposed_in_every_dtype() {
        for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
            // It has more rows than one band of the transposition.
            let tensor = Tensor::new((0..210_u8).map(f32::from).collect(), 3).to_dtype(dtype);
            let two_rows = tensor.select_rows([69, 1].into_iter());
            assert_eq!(two_rows.select_columns(1..4).into_f32(), [208.0, 209.0, 0.0, 4.0, 5.0, 0.0]);
            assert_eq!(two_rows.tiled(2, 4).into_f32(), [207.0, 208.0, 209.0, 3.0, 4.0, 5.0, 207.0, 208.0]);
            let by_columns = (0..3_u8).flat_map(|column| (0..70).map(move |row| f32::from(3 * row + column)));
            assert_eq!((tensor.transposed().rows(), tensor.transposed().into_f32()), (3, by_columns.collect()));
        }
    }
}
