//! All that an adapter does to a base, as differences that can be computed beside the base's own weights.
//!
//! A few rows that it replaces are one more LoRA, whose `B` picks those rows and whose `A` has what they gain.

use std::collections::{HashMap, HashSet};
use std::io;

use penstock_ops::{Dtype, Tensor};
use penstock_protocol::LoadError;

use super::Adapter;
use super::lora::Lora;
use super::merge::Patch;
use super::patches::Patches;
use super::unmerged::Factors;
use crate::checkpoint::StoredTensor;
use crate::resolver::Resolved;
use crate::spec::{ModelSpec, Part, Role, View};

/// Each replaced row is a rank for the whole matrix. Only a pooler, which sees one row for each text, may have more.
const MOST_ROWS: usize = 128;
/// A copy is compared with its base in pieces of this many values.
const PIECE: usize = 1 << 20;

const ALONE: &str = "Serve this adapter as a model of its own, with `--model-id`, which merges it.";

/// They are keyed by the name of the model's tensor.
#[derive(Default)]
pub(crate) struct Differences {
    matrices: HashMap<String, (StoredTensor, Vec<Lora>)>,
    /// The base's values, and the adapter's.
    vectors: HashMap<String, [Tensor; 2]>,
}

impl Differences {
    pub(crate) fn of(spec: &ModelSpec, base: &Resolved, adapter: &Adapter) -> Result<Self, LoadError> {
        let rows = spec.network.main.embedding.tokens.parts[0].shape[0];
        if let Some(own) = adapter.vocabulary(spec).filter(|&own| own != rows) {
            let cause = format!("{} has an embedding of {own} tokens, and the base's has {rows}", adapter.file);
            return Err(LoadError::new(cause, format!("Adapters that share a base share its tokens. {ALONE}")));
        }
        let (slots, mut seen) = (spec.network.slots(), HashSet::new());
        let of_matrices = slots.matrices.iter().flat_map(|slot| slot.parts.iter().map(|part| (part, Some(slot.role))));
        let all = of_matrices.chain(slots.vectors.iter().flat_map(|slot| &slot.0).map(|part| (part, None)));
        let all = Vec::from_iter(all.filter(|(part, _)| !part.name.is_empty() && seen.insert(&part.name)));
        let mut patches = Patches::new(adapter, spec, &Vec::from_iter(all.iter().map(|(part, _)| *part)))?;
        let changes = Vec::from_iter(all.iter().map(|(part, _)| (patches.replacement(part), patches.patch(part))));
        LoadError::all(patches.into_errors())?;

        let (mut differences, mut errors) = (Self::default(), Vec::new());
        for ((part, role), (copy, patch)) in all.into_iter().zip(changes) {
            if copy.is_none() && patch.is_empty() {
                continue;
            }
            let is_matrix = part.shape.len() == 2 + usize::from(part.expert.is_some());
            let added = match (role, base.found.get(&part.name)) {
                (Some(role), Some(found)) if is_matrix && role != Role::Factors => {
                    differences.add_matrix(part, role, &found.stored, copy, patch)
                }
                _ => differences.add_vector(part, base, copy, &patch).map(|()| None),
            };
            let fault = added.map_err(|error| {
                let cause = format!("`{}` cannot be compared with the base's: {error}", part.name);
                LoadError::new(cause, "Check that the weight files are readable, and that nothing is writing to them.")
            })?;
            errors.extend(fault.map(|fault| Self::refusal(adapter.file, &part.name, &fault)));
        }
        LoadError::all(errors).map(|()| differences)
    }

    pub(crate) fn refusal(file: &str, name: &str, fault: &str) -> LoadError {
        LoadError::new(format!("in {file}, `{name}` {fault}"), ALONE)
    }

    /// Returns why it cannot be computed beside its base, if it cannot.
    fn add_matrix(
        &mut self,
        part: &Part,
        role: Role,
        base: &StoredTensor,
        copy: Option<StoredTensor>,
        patch: Patch,
    ) -> io::Result<Option<String>> {
        let most = if role == Role::Pooler { usize::MAX } else { MOST_ROWS };
        let mut rows = match &copy {
            Some(_) if part.expert.is_some() => return Ok(Some("replaces the experts' weights".into())),
            Some(copy) => changed_rows(base, copy, most)?,
            None => HashMap::new(),
        };
        if let Some(trained) = &patch.rows {
            let values = trained.values.read()?.into_f32();
            rows.extend(trained.tokens.iter().copied().zip(values.chunks(part.shape[1]).map(<[f32]>::to_vec)));
        }
        if rows.len() > most {
            return Ok(Some(format!(
                "differs from the base's in more than {most} rows (`modules_to_save`, `save_embedding_layers` or \
                 `trainable_token_indices`), and adapters that share a base can replace no more"
            )));
        }
        if !rows.is_empty() && patch.lora.as_ref().is_some_and(|lora| lora.magnitude.is_some()) {
            return Ok(Some("has DoRA on other weights than the base's".into()));
        }
        let loras = Vec::from_iter(patch.lora.into_iter().chain(lora_of_rows(part, base, rows)?));
        if !loras.is_empty() {
            self.matrices.insert(part.name.clone(), (base.clone(), loras));
        }
        Ok(None)
    }

    fn add_vector(
        &mut self,
        part: &Part,
        base: &Resolved,
        copy: Option<StoredTensor>,
        patch: &Patch,
    ) -> io::Result<()> {
        let before = base.read(&Part { views: Vec::new(), expert: None, ..part.clone() }, Dtype::F32)?;
        let after = patch.apply(copy.map_or_else(|| Ok(before.clone()), |copy| copy.read())?)?;
        if !is_copy(&before, &after) {
            self.vectors.insert(part.name.clone(), [before, after]);
        }
        Ok(())
    }

    /// The names of the tensors that it changes, and that are not matrices.
    pub(crate) fn changed_vectors(&self) -> impl Iterator<Item = &String> {
        self.vectors.keys()
    }

    /// What it adds to a part of a vector.
    pub(crate) fn shift(&self, part: &Part) -> Option<Vec<f32>> {
        let [before, after] = self.vectors.get(&part.name)?.clone().map(|it| part.view(it).into_f32());
        Some(after.iter().zip(before).map(|(after, before)| after - before).collect())
    }

    /// The rank of all that it adds to a part of a matrix.
    pub(crate) fn rank(&self, part: &Part) -> usize {
        self.loras(part).iter().map(|lora| lora.rank(part)).sum()
    }

    /// Whether that part has DoRA, and if so, whether it scales the part's columns instead of its rows.
    pub(crate) fn dora_scales_columns(&self, part: &Part) -> Option<bool> {
        let swapped = part.views.iter().filter(|view| **view == View::Transposed).count() % 2 == 1;
        self.loras(part).iter().find(|lora| lora.magnitude.is_some()).map(|lora| swapped != lora.transposed)
    }

    pub(crate) fn factors(&self, part: &Part) -> io::Result<Vec<Factors>> {
        let Some((base, loras)) = self.matrices.get(&part.name) else { return Ok(Vec::new()) };
        loras.iter().map(|lora| lora.factors(part, base)).collect()
    }

    fn loras(&self, part: &Part) -> &[Lora] {
        self.matrices.get(&part.name).map_or(&[], |(_, loras)| loras)
    }
}

/// PEFT saves tables that it has not trained, in whichever type the base was loaded in.
fn is_copy(base: &Tensor, copy: &Tensor) -> bool {
    let copy = copy.values().to_f32();
    [Dtype::F32, Dtype::Bf16, Dtype::F16].into_iter().any(|dtype| base.to_dtype(dtype).into_f32() == copy)
}

/// The rows of `copy` that are not the base's, by their numbers. It gives up once there are more than `most`.
fn changed_rows(base: &StoredTensor, copy: &StoredTensor, most: usize) -> io::Result<HashMap<usize, Vec<f32>>> {
    let (rows, columns, mut changed) = (base.shape[0], base.shape[1], HashMap::new());
    let at_once = PIECE.div_ceil(columns);
    for first in (0..rows).step_by(at_once) {
        let read = |tensor: &StoredTensor| tensor.window([first..rows.min(first + at_once), 0..columns]).read();
        let (base, copy) = (read(base)?, read(copy)?);
        for row in 0..if is_copy(&base, &copy) { 0 } else { base.rows() } {
            let [base, copy] = [&base, &copy].map(|it| it.select_rows(row..row + 1));
            changed.extend((!is_copy(&base, &copy)).then(|| (first + row, copy.into_f32())));
            if changed.len() > most {
                return Ok(changed);
            }
        }
    }
    Ok(changed)
}

fn lora_of_rows(part: &Part, base: &StoredTensor, rows: HashMap<usize, Vec<f32>>) -> io::Result<Option<Lora>> {
    let (mut rows, mut gains) = (Vec::from_iter(rows), Vec::new());
    let &[outputs, inputs] = &part.shape[..] else { return Ok(None) };
    rows.sort_unstable_by_key(|(row, _)| *row);
    for (row, values) in &rows {
        let before = base.window([*row..row + 1, 0..inputs]).read()?.into_f32();
        gains.extend(values.iter().zip(before).map(|(after, before)| after - before));
    }
    let (rank, gains, rows) = (rows.len(), Tensor::new(gains, inputs), Vec::from_iter(rows.into_iter().map(|it| it.0)));
    let picking = move || {
        let mut values = vec![0.0; outputs * rank];
        rows.iter().enumerate().for_each(|(place, row)| values[row * rank + place] = 1.0);
        Ok(Tensor::new(values, rank))
    };
    Ok((rank > 0).then(|| Lora {
        module: part.name.as_str().into(),
        a: StoredTensor::computed(vec![rank, inputs], move || Ok(gains.clone())),
        b: StoredTensor::computed(vec![outputs, rank], picking),
        recent: Default::default(),
        first_output: 0,
        expert: 0,
        magnitude: None,
        scale: 1.0,
        transposed: false,
    }))
}
