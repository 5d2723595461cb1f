//! Finds the stored tensor for each slot of a spec, by rules that can be printed, or says all that is wrong.

mod activation_scales;
pub(crate) mod adapter;
mod experts;
mod faults;
mod hashes;
mod ignored;
mod names;
pub(crate) mod packed;
mod tower;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Mutex;

use penstock_ops::{Dtype, Tensor};
use penstock_protocol::LoadError;

pub(crate) use self::activation_scales::follow_activation_scales;
pub(crate) use self::adapter::{Adapter, Factors};
use self::adapter::{Patch, Patches};
pub(crate) use self::experts::follow_saved_experts;
use self::faults::{Faults, Kind};
pub(crate) use self::hashes::follow_saved_hashes;
pub(crate) use self::ignored::is_for_drafts;
use self::ignored::{SAVED_BUFFERS, is_in_tower, is_spare};
use self::names::Names;
use crate::checkpoint::{Bundle, Checkpoint, StoredTensor, is_for_activations};
use crate::spec::{Absent, Head, ModelSpec, Part};

/// The most values of a merged tensor that are kept for its other slices. Latent attention takes two for each head.
const MOST_KEPT: usize = 1 << 24;

/// The tensors that a spec needs, under the spec's names.
#[derive(Default)]
pub(crate) struct Resolved {
    found: BTreeMap<String, Found>,
    /// It describes each fallback rule that was needed.
    pub(crate) fallbacks: Vec<String>,
    pub(crate) unused: Vec<String>,
    /// The last small tensor that an adapter was merged into for a slice of it, since the next part is often another.
    merged: Mutex<Option<(String, Tensor)>>,
}

struct Found {
    stored: StoredTensor,
    patch: Patch,
    /// The length to cut a row to, or to pad it to with zeros.
    resized: Option<usize>,
}

pub(crate) fn resolve(
    spec: &ModelSpec,
    checkpoint: &Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<Resolved, LoadError> {
    let (slots, mut seen) = (spec.network.slots(), HashSet::new());
    let parts: Vec<&Part> = slots.parts().filter(|part| !part.name.is_empty() && seen.insert(&part.name)).collect();
    let names = Names::find(spec, &parts, checkpoint.name, &checkpoint.tensors)?;
    let mut search = Search::new(spec, names, checkpoint);
    let stripped = checkpoint.wrappers.iter().map(|wrapper| format!("* ← *{wrapper}.*: wrapper"));
    search.resolved.fallbacks.extend(stripped);
    if search.names.prefix != spec.base_prefix {
        search.resolved.fallbacks.push(format!("{}* ← {}*: prefix", spec.base_prefix, search.names.prefix));
    }
    let mut patches = adapter.map(|adapter| Patches::new(adapter, spec, &parts)).transpose()?;
    let resizes = adapter.is_some_and(|adapter| adapter.vocabulary(spec).is_some());
    for part in &parts {
        let replacement = patches.as_mut().and_then(|patches| patches.replacement(part));
        // An adapter that adds tokens does not save the logits' bias, which transformers lengthens with zeros.
        let saved_bias = search.names.get(&part.name).filter(|_| resizes && part.absent == Some(Absent::Zeros));
        let saved_bias = saved_bias
            .map(|(_, stored)| stored.clone())
            .filter(|it| it.dtype.is_ok() && matches!(it.shape[..], [1, len] if len > 0));
        let resized = saved_bias.as_ref().map(|_| part.shape[1]);
        let stored = replacement
            .or(saved_bias)
            .inspect(|_| search.mark_used(part))
            .or_else(|| search.find(part, checkpoint.name));
        let patch = patches.as_mut().map(|patches| patches.patch(part)).unwrap_or_default();
        search.resolved.found.extend(stored.map(|stored| (part.name.clone(), Found { stored, patch, resized })));
    }
    search.used.extend(spec.tied.iter().filter_map(|name| Some(search.names.get(name)?.0)));

    let Search { mut resolved, faults, used, mut errors, missing_head, .. } = search;
    let unused = checkpoint.tensors.keys().filter(|name| !used.contains(name.as_str()) && !is_in_tower(name));
    let unused = unused.filter(|name| !is_spare(spec, name));
    let unused = unused.filter(|name| checkpoint.method.is_none() || !is_for_activations(name));
    resolved.unused = unused.filter(|name| !SAVED_BUFFERS.iter().any(|end| name.ends_with(end))).cloned().collect();
    if resolved.unused.iter().any(|name| name.contains(".lora_A")) {
        let cause = format!("{} was saved from a PEFT model, with its LoRA layers still apart", checkpoint.name);
        return Err(LoadError::new(
            cause,
            "Save `model.merge_and_unload()`, or serve the folder of the adapter itself.",
        ));
    }
    if !missing_head.is_empty() {
        errors.push(LoadError::new(
            format!("the model is a sequence classifier, and {} has no {}", checkpoint.name, missing_head.join(", ")),
            "Save the model with its head (AutoModelForSequenceClassification, not AutoModel), or an adapter with the head \
             in `modules_to_save`. To embed with it instead, remove `architectures` from config.json.",
        ));
    }
    errors.extend(faults.into_errors());
    if let Some(patches) = patches {
        let on_codes = resolved.found.values().any(|it| it.patch.has_lora() && it.stored.reader().is_some());
        resolved.fallbacks.insert(0, patches.summary(on_codes));
        errors.extend(patches.into_errors());
    }
    LoadError::all(errors).map(|()| resolved)
}

struct Search<'a> {
    spec: &'a ModelSpec,
    names: Names<'a, StoredTensor>,
    bundles: &'a BTreeMap<String, Bundle>,
    /// Tied weights must come to the same reader.
    assembled: HashMap<&'a str, Option<StoredTensor>>,
    faults: Faults,
    errors: Vec<LoadError>,
    /// The tensors of a classifier's head that were not saved.
    missing_head: Vec<String>,
    resolved: Resolved,
    used: HashSet<&'a str>,
}

impl<'a> Search<'a> {
    fn new(spec: &'a ModelSpec, names: Names<'a, StoredTensor>, checkpoint: &'a Checkpoint) -> Self {
        let remedy = "Check that config.json and the weights were saved from the same model.";
        Self {
            spec,
            names,
            bundles: &checkpoint.bundles,
            assembled: HashMap::new(),
            faults: Faults::new(checkpoint.name, "config.json", remedy),
            resolved: Resolved::default(),
            used: HashSet::new(),
            errors: Vec::new(),
            missing_head: Vec::new(),
        }
    }

    /// The tensor called `name`, if it can fill `part` in `shape`. A quantized one is assembled from its bundle.
    fn take(&mut self, name: &'a str, stored: &StoredTensor, part: &Part, shape: &[usize]) -> Option<StoredTensor> {
        let Some(bundle) = self.bundles.get(name) else {
            return self.faults.check(name, stored, shape).then(|| stored.clone());
        };
        let assemble = || {
            let assembled = bundle.assemble(shape, part.is_transposed()).or_else(|fault| match *shape {
                [count, rows, columns] if part.may_be_transposed => {
                    bundle.assemble(&[count, columns, rows], true).ok().and_then(|it| it.transposed()).ok_or(fault)
                }
                _ => Err(fault),
            });
            assembled.map_err(|fault| self.faults.add_of_bundle(fault)).ok()
        };
        let assembled = self.assembled.entry(name).or_insert_with(assemble).clone()?;
        self.faults.check(name, &assembled, shape).then_some(assembled)
    }

    fn mark_used(&mut self, part: &Part) {
        self.used.extend(part.whole_names().filter_map(|name| Some(self.names.get(name)?.0)));
    }

    /// Looks for the part under its own name, then under its alias, and then as a tensor that is tied to it.
    fn find(&mut self, part: &Part, file: &str) -> Option<StoredTensor> {
        let (tied, head) = (&self.spec.tied, &self.spec.network.head);
        if let Some((name, stored)) = self.names.get(&part.name) {
            self.used.insert(name);
            let transposed = (part.may_be_transposed && stored.shape != part.shape && !self.bundles.contains_key(name))
                .then(|| stored.transposed())
                .flatten();
            let transposed = transposed.filter(|it| it.shape == part.shape);
            self.resolved.fallbacks.extend(transposed.as_ref().map(|_| format!("{} ← {name}: transposed", part.name)));
            let stored = transposed.as_ref().unwrap_or(stored);
            return self.take(name, stored, part, &part.shape);
        }
        if let Some((alias, (name, stored))) = part.alias.as_ref().and_then(|it| Some((it, self.names.get(&it.name)?)))
        {
            if self.used.insert(name) {
                let rule = match name.rsplit('.').next() {
                    Some("gamma" | "beta") => "each norm's weight and bias ← gamma and beta: other names".into(),
                    _ => format!("{} ← {name}: other name", part.name),
                };
                if self.resolved.fallbacks.last() != Some(&rule) {
                    self.resolved.fallbacks.push(rule);
                }
            }
            let subtensor = self.take(name, stored, part, &alias.shape)?.subtensor(alias.start, &part.shape);
            if subtensor.is_none() {
                self.faults.add(Kind::Mistyped, name, "is saved as a transposed view");
            }
            return subtensor;
        }
        if let Some((name, stored)) =
            tied.iter().filter(|_| tied.contains(&part.name)).find_map(|it| self.names.get(it))
        {
            self.resolved.fallbacks.push(format!("{} ← {name}: tied", part.name));
            return self.take(name, stored, part, &part.shape);
        }
        match part.absent {
            Some(absent) => self.resolved.fallbacks.push(format!("{} ← {}: not saved", part.name, absent.rule())),
            None if head.tokens().is_some_and(|head| head.weights.parts[0] == *part) && !tied.contains(&part.name) => {
                self.errors.push(LoadError::new(
                    format!(
                        "{file} has no `{}`, and config.json does not set `tie_word_embeddings` to true",
                        part.name
                    ),
                    "Save the model with its head (AutoModelForCausalLM or AutoModelForSeq2SeqLM, not AutoModel), or, \
                     if it was trained with tied embeddings, set `tie_word_embeddings` to true.",
                ));
            }
            None if matches!(head, Head::Labels(_))
                && (part.name.contains("classifier") || part.name.contains("pooler")) =>
            {
                self.missing_head.push(format!("`{}`", part.name));
            }
            None => self.faults.add(Kind::Missing, &part.name, "is missing"),
        }
        None
    }
}

impl Resolved {
    /// Reads a part with the adapter merged in, rounds it to `dtype`, and applies its views.
    pub(crate) fn read(&self, part: &Part, dtype: Dtype) -> io::Result<Tensor> {
        let Some(Found { stored, patch, resized }) = self.found.get(&part.name) else {
            return Ok(part.view(part.absent.expect("the resolver has found every other part").make(&part.shape)));
        };
        let unstacked = part
            .unstacked()
            .map(|(expert, part)| (stored.matrix(expert), patch.of_expert(expert, stored.shape[0]), part));
        let (stored, patch, part) = unstacked.as_ref().map_or((stored, patch, part), |it| (&it.0, &it.1, &it.2));
        // A shard reads only its own rows and columns, unless an adapter needs the whole tensor.
        if let Some((window, rest)) = part.window().filter(|_| patch.is_empty() && resized.is_none()) {
            return Ok(rest.view(stored.window(window).read()?.to_dtype(dtype)));
        }
        let merge = || patch.apply(stored.read()?);
        let may_keep = unstacked.is_none() && resized.is_none() && part.shape.iter().product::<usize>() <= MOST_KEPT;
        if let Some((window, rest)) = part.window().filter(|_| may_keep) {
            let mut merged = self.merged.lock().expect("reading does not panic");
            let tensor = merged.take().filter(|(name, _)| *name == part.name).map_or_else(merge, |it| Ok(it.1))?;
            let ([rows, columns], (_, tensor)) = (window, merged.insert((part.name.clone(), tensor)));
            return Ok(rest.view(tensor.select_rows(rows).select_columns(columns).to_dtype(dtype)));
        }
        let tensor = merge()?;
        Ok(part.view(tensor.select_columns(0..resized.unwrap_or(tensor.columns())).to_dtype(dtype)))
    }

    /// Whether two names come to the same values: as one stored tensor, or as copies.
    pub(crate) fn have_same_values(&self, first: &str, second: &str) -> bool {
        let both = self.found.get(first).zip(self.found.get(second));
        both.is_some_and(|(first, second)| {
            let is_merged = !first.stored.is_packed() || !first.patch.leaves_codes(&[]);
            first.patch.keeps_tie_with(&second.patch, is_merged) && first.stored.same_as(&second.stored)
        })
    }
}
