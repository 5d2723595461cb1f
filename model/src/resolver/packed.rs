//! Applies a part's views to codes, so that a weight that was saved quantized reaches the back end as it is.

use std::collections::HashMap;
use std::io;

use penstock_ops::{Dtype, Scheme, WeightPart};

use super::{Factors, Found, Resolved};
use crate::checkpoint::{Picks, StoredTensor};
use crate::spec::{Part, View};

/// What a part is read as.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// Floats that were saved in this type.
    Floats(safetensors::Dtype),
    /// The checkpoint's own codes.
    Packed(Scheme),
    /// Codes with a view or a patch that only floats allow.
    Dequantized,
}

impl Resolved {
    /// It is `None` for a part that was not saved.
    pub(crate) fn form(&self, part: &Part) -> Option<Form> {
        let found = self.found.get(&part.name)?;
        Some(match (found.stored.reader(), packed(found, part)) {
            (_, Some(packed)) => Form::Packed(packed.reader()?.scheme()),
            (Some(_), None) => Form::Dequantized,
            (None, None) => Form::Floats(found.stored.dtype.clone().ok()?),
        })
    }

    /// It is `None` unless the part's form is [`Form::Packed`]. An adapter's trained rows lie between its codes, in `dtype`.
    pub(crate) fn open_quantized(&self, part: &Part, dtype: Dtype) -> Option<io::Result<Vec<WeightPart>>> {
        let found = self.found.get(&part.name)?;
        Some(packed(found, part)?.open_quantized()?.and_then(|codes| found.patch.with_rows(part, codes, dtype)))
    }

    /// The LoRA that [`Resolved::open_quantized`] leaves out.
    pub(crate) fn factors(&self, part: &Part) -> io::Result<Option<Factors>> {
        self.found.get(&part.name).map_or(Ok(None), |found| found.patch.factors(part, &found.stored))
    }

    pub(crate) fn has_trained_rows(&self, part: &Part) -> bool {
        self.found.get(&part.name).is_some_and(|found| found.patch.has_rows())
    }

    pub(crate) fn lora_rank(&self, part: &Part) -> usize {
        self.found.get(&part.name).map_or(0, |found| found.patch.rank(part))
    }

    /// The names of the quantized formats among the weights, the one with the most weights first.
    pub(crate) fn quantized_formats(&self) -> Vec<String> {
        let mut counts = HashMap::<String, usize>::new();
        for Found { stored, .. } in self.found.values() {
            if let Some(reader) = stored.reader() {
                *counts.entry(reader.name()).or_default() += stored.shape.iter().product::<usize>();
            }
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_by(|ours, theirs| theirs.1.cmp(&ours.1).then(ours.0.cmp(&theirs.0)));
        counts.into_iter().map(|(name, _)| name).collect()
    }
}

/// The part with all its views, if those leave codes that a back end can hold.
fn packed(found: &Found, part: &Part) -> Option<StoredTensor> {
    found.stored.reader().filter(|_| found.patch.leaves_codes(&part.views) && found.resized.is_none())?;
    let matrix = part.expert.map_or_else(|| found.stored.clone(), |expert| found.stored.matrix(expert));
    let apply = |matrix: StoredTensor, view: &View| {
        let &[rows, columns] = &matrix.shape[..] else { return None };
        match view {
            View::Transposed => matrix.transposed(),
            View::Range(kept) => Some(matrix.select(0, kept.clone().into())),
            View::Columns(kept) => Some(matrix.select(1, kept.clone().into())),
            &View::AlternateColumns(start) => Some(matrix.select(1, Picks::Run { start, step: 2, len: columns / 2 })),
            other => Some(matrix.select(0, Picks::List(other.listed_rows(rows)?.into()))),
        }
    };
    part.views.iter().try_fold(matrix, apply).filter(StoredTensor::is_packed)
}
