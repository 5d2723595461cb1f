//! A patch of weights that stay as they were quantized. Merging would round them again, so its LoRA goes to the back end
//! beside them, and its trained rows go between them.

use std::io;

use ndarray::Axis;
use penstock_ops::{Dtype, QuantizedTensor, Tensor, WeightPart};

use super::lora::Lora;
use super::merge::{Patch, TokenRows};
use crate::checkpoint::StoredTensor;
use crate::spec::{Part, View};

/// Each run of trained rows is a part of its own, which costs a matmul some time. With more, the table is dequantized.
const MOST_RUNS: usize = 32;

/// One part's LoRA, as its views leave it.
pub(crate) struct Factors {
    /// It is `[rank, inputs]`.
    pub(crate) a: Tensor,
    /// It is `[outputs, rank]`.
    pub(crate) b: Tensor,
    /// DoRA's factor for each output, or for each column of an embedding.
    pub(crate) scales: Option<Vec<f32>>,
    pub(crate) scales_columns: bool,
}

/// The stored rows and columns that a part's views keep, and whether they swap the two.
fn picks(part: &Part) -> ([Vec<u32>; 2], bool) {
    let size = &part.shape[part.shape.len() - 2..];
    let (mut picks, mut swapped) = ([size[0], size[1]].map(|len| Vec::from_iter(0..len as u32)), false);
    for view in &part.views {
        let (rows, columns) = (usize::from(swapped), usize::from(!swapped));
        match view {
            View::Transposed => swapped = !swapped,
            View::Range(kept) => picks[rows] = picks[rows][kept.clone()].to_vec(),
            View::Columns(kept) => picks[columns] = picks[columns][kept.clone()].to_vec(),
            &View::AlternateColumns(first) => {
                picks[columns] = picks[columns][first..].iter().step_by(2).copied().collect()
            }
            View::Affine { .. } => {}
            other => {
                let listed =
                    other.listed_rows(picks[rows].len()).expect("an unmerged LoRA takes only views that pick or scale");
                picks[rows] = listed.into_iter().map(|row| picks[rows][row as usize]).collect();
            }
        }
    }
    (picks, swapped)
}

impl TokenRows {
    fn runs(&self) -> usize {
        let mut tokens = self.tokens.clone();
        tokens.sort_unstable();
        tokens.chunk_by(|token, next| token + 1 >= *next).count()
    }
}

impl Patch {
    pub(in crate::resolver) fn has_lora(&self) -> bool {
        self.lora.is_some()
    }

    pub(in crate::resolver) fn has_rows(&self) -> bool {
        self.rows.is_some()
    }

    /// Whether it can be applied while the codes stay as they are, if they are read under these `views`.
    pub(in crate::resolver) fn leaves_codes(&self, views: &[View]) -> bool {
        let swapped = views.iter().filter(|view| **view == View::Transposed).count() % 2 == 1;
        // Latent attention multiplies by its keys' transpose, where DoRA's scales would fall on the inputs.
        let scales_inputs = self.lora.as_ref().is_some_and(|it| it.magnitude.is_some() && swapped && !it.transposed);
        !scales_inputs && self.rows.as_ref().is_none_or(|rows| !swapped && rows.runs() <= MOST_RUNS)
    }

    /// The rank of its LoRA for `part`.
    pub(in crate::resolver) fn rank(&self, part: &Part) -> usize {
        self.lora.as_ref().map_or(0, |lora| lora.rank(part))
    }

    /// Cuts the `codes` of `part` around its trained rows, and puts those in their places.
    pub(in crate::resolver) fn with_rows(
        &self,
        part: &Part,
        codes: QuantizedTensor,
        dtype: Dtype,
    ) -> io::Result<Vec<WeightPart>> {
        let Some(TokenRows { tokens, values }) = &self.rows else { return Ok(vec![codes.into()]) };
        let (([rows, columns], _), mut places) = (picks(part), vec![None; part.shape[0]]);
        tokens.iter().enumerate().for_each(|(place, &token)| places[token] = Some(place));
        let trained = values.read()?.transposed().select_rows(columns.iter().map(|&it| it as usize)).transposed();
        let (places, mut end) = (Vec::from_iter(rows.iter().map(|&row| places[row as usize])), 0);
        let of_run = |run: &[Option<usize>]| {
            end += run.len();
            match run[0] {
                Some(_) => trained.select_rows(run.iter().flatten().copied()).to_dtype(dtype).into(),
                None => codes.select_rows(end - run.len()..end).into(),
            }
        };
        Ok(places.chunk_by(|place, next| place.is_some() == next.is_some()).map(of_run).collect())
    }

    /// Its LoRA for `part`, which is found in `stored`.
    pub(in crate::resolver) fn factors(&self, part: &Part, stored: &StoredTensor) -> io::Result<Option<Factors>> {
        self.lora.as_ref().map(|lora| lora.factors(part, stored)).transpose()
    }
}

impl Lora {
    pub(super) fn rank(&self, part: &Part) -> usize {
        self.a.shape[0] / part.expert.map_or(1, |_| part.shape[0])
    }

    /// Its factors for `part`, whose base is found in `stored`.
    pub(super) fn factors(&self, part: &Part, stored: &StoredTensor) -> io::Result<Factors> {
        let mut lora = part.expert.into_iter().fold(self.clone(), |lora, expert| lora.of_expert(expert, part.shape[0]));
        let (picks, swapped) = picks(part);
        let [outputs, inputs] = [lora.transposed, !lora.transposed].map(|of_columns| &picks[usize::from(of_columns)]);
        let scales = lora.magnitude.as_ref().map(|_| lora.dora_scales(stored, outputs)).transpose()?;
        for view in &part.views {
            lora.scale *= if let View::Affine { times, .. } = view { *times } else { 1.0 };
        }
        let by_output = lora.read_b(outputs.iter().map(|&it| it as usize))?;
        let by_input = lora.read_a()?.t().select(Axis(0), &Vec::from_iter(inputs.iter().map(|&it| it as usize)));
        let [by_output, by_input] =
            [by_output, by_input].map(|it| Tensor::new(it.iter().copied().collect(), it.ncols()));
        let scales_columns = swapped != lora.transposed;
        let (b, a) = if scales_columns { (by_input, by_output) } else { (by_output, by_input) };
        Ok(Factors { a: a.transposed(), b, scales, scales_columns })
    }
}
