//! Some rows and columns of a tensor that was saved quantized. Views and shards are cut from it without reading a code.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use penstock_ops::{QuantizedTensor, Scheme, Tensor};

/// One quantized tensor of a checkpoint. Its rows are counted through all the matrices that it stacks.
pub(crate) trait Reader: Send + Sync {
    /// What users call its format, such as `Q4_K` or `gptq-int4`.
    fn name(&self) -> String;

    /// As far as the headers tell. The values may allow one that takes a little less memory.
    fn scheme(&self) -> Scheme;

    /// Gives `rows`, which are of one matrix. Nothing else reads values, as they may not have been downloaded yet.
    fn open(&self, rows: Range<usize>) -> io::Result<QuantizedTensor>;
}

/// Places along one dimension.
#[derive(Clone, PartialEq)]
pub(crate) enum Picks {
    Run { start: usize, step: usize, len: usize },
    List(Arc<[u32]>),
}

impl From<Range<usize>> for Picks {
    fn from(range: Range<usize>) -> Self {
        Self::Run { start: range.start, step: 1, len: range.len() }
    }
}

impl Picks {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run { len, .. } => *len,
            Self::List(list) => list.len(),
        }
    }

    fn at(&self, index: usize) -> usize {
        match self {
            Self::Run { start, step, .. } => start + step * index,
            Self::List(list) => list[index] as usize,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    /// Those of its places that `picks` picks.
    pub(super) fn select(&self, picks: &Self) -> Self {
        match (self, picks) {
            (Self::Run { step: own, .. }, &Self::Run { start, step, len }) => {
                Self::Run { start: self.at(start), step: own * step, len }
            }
            _ => Self::List(picks.iter().map(|index| self.at(index) as u32).collect()),
        }
    }
}

#[derive(Clone)]
pub(super) struct Selection {
    pub(super) reader: Arc<dyn Reader>,
    /// The reader's rows in each matrix.
    height: usize,
    matrices: Range<usize>,
    /// The rows and columns of each of the reader's matrices.
    picks: [Picks; 2],
    /// Whether the reader's rows are seen as columns.
    pub(super) transposed: bool,
}

impl Selection {
    pub(super) fn whole(shape: &[usize], reader: Arc<dyn Reader>) -> Self {
        let size = |from_last: usize| shape.iter().rev().nth(from_last).copied().unwrap_or(1);
        let (height, matrices) = (size(1), 0..shape.iter().rev().skip(2).product());
        // A vector is saved as one row, and read as one column.
        Self { reader, height, matrices, picks: [(0..height).into(), (0..size(0)).into()], transposed: shape.len() < 2 }
    }

    pub(super) fn matrix(&self, index: usize) -> Self {
        let index = self.matrices.start + index;
        Self { matrices: index..index + 1, ..self.clone() }
    }

    pub(super) fn transposed(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    /// Picks among its rows, or with a `dimension` of one among its columns.
    pub(super) fn select(&self, dimension: usize, picks: &Picks) -> Self {
        let (mut selected, dimension) = (self.clone(), dimension ^ usize::from(self.transposed));
        selected.picks[dimension] = self.picks[dimension].select(picks);
        selected
    }

    /// Its first matrix, not transposed.
    pub(super) fn open(&self) -> io::Result<QuantizedTensor> {
        let ([rows, columns], before) = (&self.picks, self.matrices.start * self.height);
        let (first, last) = (rows.iter().min().unwrap_or(0), rows.iter().max().unwrap_or(0));
        let span = self.reader.open(before + first..before + last + 1)?;
        Ok(span.select_rows(rows.iter().map(|row| row - first)).select_columns(columns.iter()))
    }

    pub(super) fn dequantize(&self) -> io::Result<Vec<f32>> {
        let oriented = |matrix: Tensor| if self.transposed { matrix.transposed() } else { matrix }.into_f32();
        let matrices = (0..self.matrices.len()).map(|index| self.matrix(index).open()?.dequantize().map(oriented));
        Ok(matrices.collect::<io::Result<Vec<_>>>()?.concat())
    }

    pub(super) fn same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.reader, &other.reader)
            && (&self.matrices, &self.picks, self.transposed) == (&other.matrices, &other.picks, other.transposed)
    }
}
