//! One tensor of a checkpoint, as the model sees it: floats in a file, codes behind a reader, or computed from others.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use penstock_ops::{QuantizedTensor, Tensor};
use safetensors::Dtype;

use super::in_file::InFile;
use super::selection::{Picks, Reader, Selection};

/// Nothing is read until [`StoredTensor::read`] or [`StoredTensor::open_quantized`].
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub(crate) shape: Vec<usize>,
    /// The floating-point type that it is read in, or the name of a type that cannot be served by itself.
    pub(crate) dtype: Result<Dtype, String>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    File(InFile),
    Quantized(Selection),
    Joined(Joined),
    Computed(Arc<dyn Fn() -> io::Result<Tensor> + Send + Sync>),
}

/// The rows of several tensors.
#[derive(Clone)]
pub(super) struct Joined {
    /// Matrices of one width, or stacks of equally many.
    pub(super) pieces: Arc<[StoredTensor]>,
    /// Among the rows of all the pieces, one after another.
    pub(super) rows: Picks,
    /// Whether those rows are seen as columns.
    pub(super) transposed: bool,
}

impl From<InFile> for StoredTensor {
    fn from(tensor: InFile) -> Self {
        let dtype = match tensor.dtype {
            float @ (Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64) => Ok(float),
            other => Err(other.to_string()),
        };
        Self { shape: tensor.shape.clone(), dtype, source: Source::File(tensor) }
    }
}

impl From<Joined> for StoredTensor {
    fn from(joined: Joined) -> Self {
        let first = &joined.pieces[0].dtype;
        let dtype =
            if joined.pieces.iter().all(|piece| piece.dtype == *first) { first.clone() } else { Ok(Dtype::F32) };
        Self { shape: joined.shape(), dtype, source: Source::Joined(joined) }
    }
}

impl StoredTensor {
    /// The reader's columns are the last dimension of `shape`.
    pub(crate) fn quantized(shape: Vec<usize>, reader: Arc<dyn Reader>) -> Self {
        Self { source: Source::Quantized(Selection::whole(&shape, reader)), shape, dtype: Ok(Dtype::F32) }
    }

    /// `compute` gives a row for each place of the first dimension. It is called again for each slice that is read.
    pub(crate) fn computed(
        shape: Vec<usize>,
        compute: impl Fn() -> io::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { shape, dtype: Ok(Dtype::F32), source: Source::Computed(Arc::new(compute)) }
    }

    /// The rows of matrices of one width, or of each matrix in stacks, piece after piece unless an `order` is given.
    pub(crate) fn joined(pieces: Vec<Self>, order: Option<Picks>) -> Self {
        let all = 0..pieces.iter().map(|piece| piece.shape[piece.shape.len() - 2]).sum();
        Joined { pieces: pieces.into(), rows: order.unwrap_or(all.into()), transposed: false }.into()
    }

    /// `kind` says what it is.
    pub(super) fn unreadable(shape: Vec<usize>, kind: &str) -> Self {
        Self { dtype: Err(kind.into()), ..Self::computed(shape, || Err(io::ErrorKind::Unsupported.into())) }
    }

    /// A tensor of `shape` that is computed from all its values, and has its type.
    fn rearranged(&self, shape: Vec<usize>, rearrange: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        let whole = self.clone();
        Self { dtype: self.dtype.clone(), ..Self::computed(shape, move || whole.read().map(&rearrange)) }
    }

    fn of(shape: Vec<usize>, selection: Selection) -> Self {
        Self { shape, dtype: Ok(Dtype::F32), source: Source::Quantized(selection) }
    }

    pub(super) fn in_file(&self) -> Option<&InFile> {
        if let Source::File(tensor) = &self.source { Some(tensor) } else { None }
    }

    /// Its reader, if it was saved quantized.
    pub(crate) fn reader(&self) -> Option<&dyn Reader> {
        match &self.source {
            Source::Quantized(selection) => Some(&*selection.reader),
            Source::Joined(joined) => joined.pieces.iter().find_map(Self::reader),
            Source::File(_) | Source::Computed(_) => None,
        }
    }

    /// Whether it is a matrix of codes whose groups run along its rows, which a back end can hold as they are.
    pub(crate) fn is_packed(&self) -> bool {
        matches!(&self.source, Source::Quantized(selection) if !selection.transposed && self.shape.len() == 2)
    }

    /// It is `None` unless it [is packed](StoredTensor::is_packed).
    pub(crate) fn open_quantized(&self) -> Option<io::Result<QuantizedTensor>> {
        let Source::Quantized(selection) = &self.source else { return None };
        self.is_packed().then(|| selection.open())
    }

    /// The tensor of `shape` that begins at its `start`th value, unless it is a view whose values are not in order.
    pub(crate) fn subtensor(&self, start: usize, shape: &[usize]) -> Option<Self> {
        match (&self.source, &self.shape[..], shape) {
            (Source::File(tensor), ..) => Some(tensor.subtensor(start, shape)?.into()),
            _ if shape == self.shape => Some(self.clone()),
            (_, &[_, height, width], &[rows, columns]) if columns == width => {
                let first = start / width % height;
                Some(self.matrix(start / (height * width)).select(0, (first..first + rows).into()))
            }
            _ => {
                let (count, columns) = (shape.iter().product::<usize>(), shape.iter().skip(1).product());
                let cut = move |whole: Tensor| Tensor::new(whole.into_f32()[start..][..count].to_vec(), columns);
                Some(self.rearranged(shape.to_vec(), cut))
            }
        }
    }

    /// One of the matrices that it stacks.
    pub(crate) fn matrix(&self, index: usize) -> Self {
        let shape = self.shape[1..].to_vec();
        match &self.source {
            Source::File(tensor) => tensor.matrix(index).into(),
            Source::Quantized(selection) => Self::of(shape, selection.matrix(index)),
            Source::Joined(joined) => joined.matrix(index).into(),
            Source::Computed(_) => {
                let (rows, columns) = (shape[0], shape[1]);
                self.rearranged(shape, move |stack| stack.select_rows(index..index + 1).tiled(rows, columns))
            }
        }
    }

    /// The same values with the last two dimensions swapped, if it is a matrix or a stack of them.
    pub(crate) fn transposed(&self) -> Option<Self> {
        let shape = match self.shape[..] {
            [rows, columns] => vec![columns, rows],
            [count, rows, columns] => vec![count, columns, rows],
            _ => return None,
        };
        match &self.source {
            Source::File(tensor) => Some(tensor.transposed().into()),
            Source::Quantized(selection) => Some(Self::of(shape, selection.transposed())),
            Source::Joined(joined) => Some(Joined { transposed: !joined.transposed, ..joined.clone() }.into()),
            Source::Computed(_) => (shape.len() == 2).then(|| self.rearranged(shape, |matrix| matrix.transposed())),
        }
    }

    /// Picks among the values of a vector or the rows of a matrix, or with a `dimension` of one among the columns.
    pub(crate) fn select(&self, dimension: usize, picks: Picks) -> Self {
        let mut shape = self.shape.clone();
        shape[dimension] = picks.len();
        match &self.source {
            Source::Quantized(selection) if shape.len() <= 2 => Self::of(shape, selection.select(dimension, &picks)),
            Source::Joined(joined) if shape.len() == 2 => joined.select(dimension, picks),
            _ if dimension == 0 => self.rearranged(shape, move |whole| whole.select_rows(picks.iter())),
            _ => self.rearranged(shape, move |whole| whole.transposed().select_rows(picks.iter()).transposed()),
        }
    }

    /// Slices a matrix to some rows and columns.
    pub(crate) fn window(&self, [rows, columns]: [Range<usize>; 2]) -> Self {
        match &self.source {
            Source::File(tensor) => tensor.window([rows, columns]).into(),
            Source::Quantized(_) | Source::Joined(_) => self.select(0, rows.into()).select(1, columns.into()),
            Source::Computed(_) => self.rearranged(vec![rows.len(), columns.len()], move |whole| {
                whole.select_rows(rows.clone()).select_columns(columns.clone())
            }),
        }
    }

    /// Codes are dequantized exactly, to float32.
    pub(crate) fn read(&self) -> io::Result<Tensor> {
        match (&self.source, &self.dtype) {
            (_, Err(other)) => Err(io::Error::other(format!("cannot read a tensor of type {other}"))),
            (Source::File(tensor), _) => tensor.read(),
            (Source::Quantized(selection), _) => {
                Ok(Tensor::new(selection.dequantize()?, self.shape.iter().skip(1).product()))
            }
            (Source::Joined(joined), _) => joined.read(),
            (Source::Computed(compute), _) => compute(),
        }
    }

    /// Its values, if they are int64 and can be read.
    pub(crate) fn read_integers(&self) -> Option<Vec<i64>> {
        self.in_file().filter(|tensor| tensor.dtype == Dtype::I64)?.read_as().ok()
    }

    /// As [`StoredTensor::same_as`], but for any strides.
    pub(crate) fn has_values_of(&self, other: &Self) -> bool {
        let alike = (&self.dtype, &self.shape) == (&other.dtype, &other.shape);
        match (&self.source, &other.source) {
            (Source::File(ours), Source::File(theirs)) => alike && ours.has_values_of(theirs),
            _ => alike && self.dtype.is_err() || self.same_as(other),
        }
    }

    /// Whether two tensors are copies of each other. One that cannot be read is a copy of none.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        match (&self.source, &other.source) {
            (Source::File(ours), Source::File(theirs)) => ours.same_as(theirs),
            (Source::Quantized(ours), Source::Quantized(theirs)) => ours.same_as(theirs),
            (Source::Computed(ours), Source::Computed(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}
