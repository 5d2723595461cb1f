//! Cuts and reads a tensor whose rows were saved in several others, each perhaps of another type.

use std::io;

use penstock_ops::Tensor;

use super::selection::Picks;
use super::stored::{Joined, StoredTensor};

impl Joined {
    pub(super) fn shape(&self) -> Vec<usize> {
        let mut shape = self.pieces[0].shape.clone();
        let last = shape.len() - 1;
        shape[last - 1] = self.rows.len();
        shape.swap(last, last - usize::from(self.transposed));
        shape
    }

    fn map(&self, change: impl Fn(&StoredTensor) -> StoredTensor) -> Self {
        Self { pieces: self.pieces.iter().map(change).collect(), ..self.clone() }
    }

    pub(super) fn matrix(&self, index: usize) -> Self {
        self.map(|stack| stack.matrix(index))
    }

    /// Rows that all lie in one piece become a view of that piece, and so stay in the form that they were saved in.
    pub(super) fn select(&self, dimension: usize, picks: Picks) -> StoredTensor {
        if (dimension == 1) != self.transposed {
            return self.map(|piece| piece.select(1, picks.clone())).into();
        }
        let (rows, mut start) = (self.rows.select(&picks), 0);
        for piece in self.pieces.iter().filter(|piece| piece.shape.len() == 2) {
            let own = start..start + piece.shape[0];
            start = own.end;
            if rows.iter().all(|row| own.contains(&row)) {
                let view = piece.select(0, Picks::List(rows.iter().map(|row| (row - own.start) as u32).collect()));
                return view.transposed().filter(|_| self.transposed).unwrap_or(view);
            }
        }
        Self { rows, ..self.clone() }.into()
    }

    pub(super) fn read(&self) -> io::Result<Tensor> {
        let concatenated = |tensors: &mut dyn Iterator<Item = io::Result<Tensor>>| {
            Ok::<_, io::Error>(tensors.map(|it| it.map(Tensor::into_f32)).collect::<io::Result<Vec<_>>>()?.concat())
        };
        if let [count, rows, columns] = self.shape()[..] {
            let values = concatenated(&mut (0..count).map(|index| self.matrix(index).read()))?;
            return Ok(Tensor::new(values, rows * columns));
        }
        let all = Tensor::new(concatenated(&mut self.pieces.iter().map(StoredTensor::read))?, self.pieces[0].shape[1]);
        let picked = all.select_rows(self.rows.iter());
        Ok(if self.transposed { picked.transposed() } else { picked })
    }
}
