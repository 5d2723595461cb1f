//! Finds the stored tensor for each slot of a spec, by rules that can be printed, or says all that is wrong.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use penstock_protocol::LoadError;

use crate::checkpoint::{Checkpoint, Stored};
use crate::spec::{ModelSpec, Part};

/// Faults of one kind that are spelled out. A wrong config gives one for each layer, and they all say the same.
const FAULTS_SHOWN: usize = 4;

/// The tensors that a spec needs, under the spec's names.
#[derive(Clone)]
pub(crate) struct Resolved {
    found: BTreeMap<String, (String, Stored)>,
    /// Each rule that was needed, in words.
    pub(crate) fallbacks: Vec<String>,
    pub(crate) unused: Vec<String>,
}

pub(crate) fn resolve(spec: &ModelSpec, checkpoint: &Checkpoint) -> Result<Resolved, LoadError> {
    let slots = spec.network.slots();
    let prefix = find_prefix(spec, slots.parts(), checkpoint)?;
    let names = Names { spec, checkpoint, prefix };
    let mut resolved = Resolved { found: BTreeMap::new(), fallbacks: Vec::new(), unused: Vec::new() };
    if prefix != spec.base_prefix {
        resolved.fallbacks.push(format!("{}* ← {prefix}*: prefix", spec.base_prefix));
    }

    let (mut faults, mut seen) = (Faults::default(), HashSet::new());
    for part in slots.parts().filter(|part| seen.insert(&part.name)) {
        let Some((name, stored)) = names.own(&part.name).or_else(|| names.tied(&part.name)) else {
            if !part.zero_if_missing {
                faults.missing.push(part.name.clone());
            }
            continue;
        };
        faults.check(part, name, stored);
        if names.own(&part.name).is_none() {
            resolved.fallbacks.push(format!("{} ← {name}: tied", part.name));
        }
        // Tied tensors that were saved as copies are loaded once.
        let twins = spec.tied.iter().filter(|_| spec.tied.contains(&part.name)).filter_map(|it| resolved.found.get(it));
        let twin = twins.into_iter().find(|(other, twin)| other == name || twin.same_as(stored)).cloned();
        resolved.found.insert(part.name.clone(), twin.unwrap_or_else(|| (name.to_owned(), stored.clone())));
    }
    faults.into_result(spec, checkpoint)?;

    let wanted = slots.parts().map(|part| &part.name).chain(&spec.tied);
    let known: HashSet<&str> = wanted.filter_map(|name| Some(names.own(name)?.0)).collect();
    resolved.unused = checkpoint.tensors.keys().filter(|name| !known.contains(name.as_str())).cloned().collect();
    Ok(resolved)
}

/// What stands before the body's names in this checkpoint: the prefix under which most of them are found.
fn find_prefix<'a, 'b>(
    spec: &'a ModelSpec,
    parts: impl Iterator<Item = &'b Part>,
    checkpoint: &'a Checkpoint,
) -> Result<&'a str, LoadError> {
    let wanted: HashSet<&str> = parts.filter_map(|part| part.name.strip_prefix(spec.base_prefix)).collect();
    let mut votes: BTreeMap<&str, usize> = BTreeMap::from([(spec.base_prefix, 0)]);
    for name in checkpoint.tensors.keys() {
        let cuts = boundaries(name).filter(|&cut| wanted.contains(&name[cut..]));
        cuts.for_each(|cut| *votes.entry(&name[..cut]).or_default() += 1);
    }
    let most = votes.values().max().copied();
    votes.retain(|_, count| Some(*count) == most);
    match votes.into_keys().collect::<Vec<_>>()[..] {
        ref winners if winners.contains(&spec.base_prefix) => Ok(spec.base_prefix),
        [only] => Ok(only),
        ref winners => Err(LoadError::new(
            format!("{} holds the model more than once, under the prefixes {winners:?}", checkpoint.name),
            "Save the one to be served by itself, with `save_pretrained`.",
        )),
    }
}

/// Where each dot-separated piece of `name` starts.
fn boundaries(name: &str) -> impl DoubleEndedIterator<Item = usize> {
    [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1))
}

struct Names<'a> {
    spec: &'a ModelSpec,
    checkpoint: &'a Checkpoint,
    prefix: &'a str,
}

impl<'a> Names<'a> {
    fn own(&self, name: &str) -> Option<(&'a str, &'a Stored)> {
        let stored = |name: String| self.checkpoint.tensors.get_key_value(&name).map(|(name, it)| (name.as_str(), it));
        match name.strip_prefix(self.spec.base_prefix) {
            Some(rest) => stored(format!("{}{rest}", self.prefix)),
            // The head is outside the body, so it has only those wrappers' prefixes that are outside too.
            None => boundaries(self.prefix).rev().find_map(|cut| stored(format!("{}{name}", &self.prefix[..cut]))),
        }
    }

    fn tied(&self, name: &String) -> Option<(&'a str, &'a Stored)> {
        self.spec.tied.iter().filter(|_| self.spec.tied.contains(name)).find_map(|member| self.own(member))
    }
}

#[derive(Default)]
struct Faults {
    missing: Vec<String>,
    misshapen: Vec<String>,
    mistyped: Vec<String>,
}

impl Faults {
    fn check(&mut self, part: &Part, name: &str, stored: &Stored) {
        if stored.shape != part.shape {
            self.misshapen.push(format!("`{name}` is {:?} where config.json implies {:?}", stored.shape, part.shape));
        } else if let Err(dtype) = &stored.dtype {
            self.mistyped.push(format!("`{name}` is of type {dtype}"));
        }
    }

    fn into_result(mut self, spec: &ModelSpec, checkpoint: &Checkpoint) -> Result<(), LoadError> {
        let file = &checkpoint.name;
        let (mut causes, mut remedies) = (Vec::new(), BTreeSet::new());
        let head = &spec.network.head.weights.parts[0].name;
        if !spec.tied.contains(head) && self.missing.extract_if(.., |name| name == head).count() > 0 {
            causes.push(format!("{file} has no `{head}`, and config.json does not set `tie_word_embeddings` to true"));
            remedies.insert(
                "Save the model with its head (AutoModelForCausalLM or AutoModelForSeq2SeqLM, not AutoModel), or, if \
                 it was trained with tied embeddings, set `tie_word_embeddings` to true.",
            );
        }
        let missing: Vec<String> = self.missing.iter().map(|name| format!("`{name}` is missing")).collect();
        let from_one_model = "Check that config.json and the weights were saved from the same model.";
        let unquantized = "Save the model in float32, bfloat16 or float16, without quantization.";
        for (faults, remedy) in
            [(missing, from_one_model), (self.misshapen, from_one_model), (self.mistyped, unquantized)]
        {
            causes.extend(faults.iter().take(FAULTS_SHOWN).map(|fault| format!("in {file}, {fault}")));
            if faults.len() > FAULTS_SHOWN {
                causes.push(format!("and so are {} more tensors", faults.len() - FAULTS_SHOWN));
            }
            remedies.extend(faults.first().map(|_| remedy));
        }
        if causes.is_empty() {
            Ok(())
        } else {
            Err(LoadError::new(causes.join("\n"), Vec::from_iter(remedies).join("\n")))
        }
    }
}

impl Resolved {
    /// The stored name of the tensor that fills `name`, and its type.
    pub(crate) fn source(&self, name: &str) -> Option<(&str, DType)> {
        self.found
            .get(name)
            .and_then(|(stored_name, stored)| Some((stored_name.as_str(), *stored.dtype.as_ref().ok()?)))
    }
}

impl SimpleBackend for Resolved {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: candle_nn::Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, device)?;
        if *tensor.shape() != shape {
            candle_core::bail!("`{name}` is {:?}, not {shape:?}", tensor.shape());
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let (_, stored) = self.found.get(name).ok_or(candle_core::Error::CannotFindTensor { path: name.to_owned() })?;
        stored.read()?.to_dtype(dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.found.contains_key(name)
    }
}
