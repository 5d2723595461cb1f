//! A PEFT LoRA adapter, merged into each weight as that is read.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use candle_core::{DType, Tensor};
use penstock_protocol::LoadError;
use regex::Regex;
use serde_json::{Map, Value};

use super::faults::{Faults, Kind};
use super::names::Names;
use crate::WeightFiles;
use crate::checkpoint::{Checkpoint, Stored};
use crate::config::Config;
use crate::spec::{ModelSpec, Part, View};

/// Settings under which an adapter is not its base's weights plus a product.
const UNSUPPORTED: &[&str] = &[
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
];

/// What an adapter has for one of the model's tensors.
#[derive(Default)]
struct Saved {
    /// A trained copy, which takes the base's place.
    whole: Option<Stored>,
    a: Option<Stored>,
    b: Option<Stored>,
    /// DoRA's length for each output.
    magnitude: Option<Stored>,
    /// An embedding's factors are those of its transpose.
    is_embedding: bool,
}

pub(crate) struct Adapter {
    file: &'static str,
    /// By the name of the model's tensor.
    saved: BTreeMap<String, Saved>,
    alpha: f64,
    /// Other alphas, for the modules whose names match.
    alphas: Vec<(Regex, f64)>,
    rank_stabilized: bool,
    /// Modules that were trained as copies, and so came untied.
    copied: Vec<String>,
}

impl Adapter {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let config = Config::read(&folder.join("adapter_config.json"))?;
        let merge = "Merge the adapter in Python, with `merge_and_unload`, and serve the result.";
        if config.text("peft_type", "") != "LORA" {
            config.unsupported("peft_type", merge);
        }
        UNSUPPORTED.iter().filter(|field| config.is_on(field)).for_each(|field| config.unsupported(field, merge));
        let start = config.or("init_lora_weights", Value::Null);
        if ["pissa", "olora", "corda", "loftq", "lora_ga", "astra"]
            .iter()
            .any(|it| start.as_str().is_some_and(|start| start.starts_with(it)))
        {
            config.unsupported("init_lora_weights", &format!("That method changes the base's weights too. {merge}"));
        }
        let alphas = config
            .or("alpha_pattern", Map::new())
            .into_iter()
            .map(|(pattern, alpha)| Some((Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok()?, alpha.as_f64()?)));
        let alphas = alphas.collect::<Option<_>>().unwrap_or_else(|| {
            config.invalid("alpha_pattern", "it must map regular expressions to numbers");
            Vec::new()
        });
        let (alpha, rank_stabilized) = (config.or("lora_alpha", 8.0), config.or("use_rslora", false));
        let copied =
            if config.or("ensure_weight_tying", false) { Vec::new() } else { config.or("modules_to_save", Vec::new()) };
        let adapts_down =
            config.or("target_parameters", Vec::<String>::new()).iter().any(|it| it.ends_with("down_proj"));
        let ((), checkpoint) = LoadError::both(config.verdict(), Checkpoint::open(folder, WeightFiles::ADAPTER))?;
        Ok(Self {
            file: checkpoint.name,
            saved: by_target(checkpoint.tensors, adapts_down),
            alpha,
            alphas,
            rank_stabilized,
            copied,
        })
    }

    /// The rows of the embedding, if the adapter has its own: fine-tuning often adds tokens.
    pub(crate) fn vocabulary(&self, spec: &ModelSpec) -> Option<usize> {
        let embedding = &spec.network.main.embedding.tokens.parts[0].name;
        let endings = spec.tied.iter().chain([embedding]).map(|name| name.trim_start_matches(spec.base_prefix));
        let own = |ending: &str| {
            self.saved.iter().filter(|(name, _)| name.ends_with(ending)).find_map(|it| it.1.whole.as_ref())
        };
        endings.filter_map(own).find_map(|table| table.shape.first().copied())
    }

    /// The tensors that it has whole, by their names in the model.
    pub(crate) fn copies(&self) -> impl Iterator<Item = (&String, &Stored)> {
        self.saved.iter().filter_map(|(name, saved)| Some((name, saved.whole.as_ref()?)))
    }

    pub(super) fn patches<'a>(&'a self, spec: &'a ModelSpec, parts: &[&Part]) -> Result<Patches<'a>, LoadError> {
        let remedy = "Check that the adapter was trained on this base model (--base-model-id names another).";
        let (names, faults) =
            (Names::find(spec, parts, self.file, &self.saved)?, Faults::new(self.file, "the base model", remedy));
        Ok(Patches { adapter: self, spec, names, faults, used: HashSet::new() })
    }
}

/// `adapts_down` is whether the stacked experts' `down_proj` is among the targets.
fn by_target(tensors: BTreeMap<String, Stored>, adapts_down: bool) -> BTreeMap<String, Saved> {
    let mut all: BTreeMap<String, Saved> = BTreeMap::new();
    for (name, stored) in tensors.into_iter().filter(|(name, _)| !super::is_for_images(name)) {
        // PEFT wraps the experts once for each of their two tensors, and the names tell only which wrapper is inside.
        let is_down = adapts_down && !name.contains(".experts.base_layer.");
        let name =
            name.trim_start_matches("base_model.model.").replace(".base_layer.", ".").replace(".modules_to_save.", ".");
        let Some((module, role)) = name.split_once(".lora_") else {
            all.entry(name).or_default().whole = Some(stored);
            continue;
        };
        let tensor = match module.ends_with(".experts") {
            true if is_down => "down_proj",
            true => "gate_up_proj",
            false => "weight",
        };
        let (role, saved) =
            (role.split('.').next().unwrap_or(role), all.entry(format!("{module}.{tensor}")).or_default());
        saved.is_embedding |= role.starts_with("embedding_");
        match role.trim_start_matches("embedding_") {
            "A" if !name.ends_with(".bias") => saved.a = Some(stored),
            "B" if !name.ends_with(".bias") => saved.b = Some(stored),
            "magnitude_vector" => saved.magnitude = Some(stored),
            _ => all.entry(name).or_default().whole = Some(stored),
        }
    }
    all
}

/// An adapter, laid over one spec.
pub(super) struct Patches<'a> {
    adapter: &'a Adapter,
    spec: &'a ModelSpec,
    names: Names<'a, Saved>,
    faults: Faults,
    used: HashSet<&'a str>,
}

impl<'a> Patches<'a> {
    /// The adapter's own copy of `part`, or of a tensor that is still tied to it.
    pub(super) fn replacement(&mut self, part: &Part) -> Option<Stored> {
        let is_copied =
            |name: &str| self.adapter.copied.iter().any(|module| name.ends_with(&format!("{module}.weight")));
        let tied = self.spec.tied.iter().filter(|name| self.spec.tied.contains(&part.name) && !is_copied(name));
        let whole = |name: &String| self.names.get(name).and_then(|(name, saved)| Some((name, saved.whole.as_ref()?)));
        let candidates: Vec<_> = part.whole_names().chain(tied).filter_map(whole).collect();
        self.used.extend(candidates.iter().map(|(name, _)| name));
        let &(name, stored) = candidates.first()?;
        self.faults.check(name, stored, &part.shape);
        Some(stored.clone())
    }

    pub(super) fn lora(&mut self, part: &Part) -> Option<Lora> {
        let own = self.names.get(&part.name).map(|found| (found, &part.shape, 0));
        let by_alias =
            || part.alias.as_ref().and_then(|alias| Some((self.names.get(&alias.name)?, &alias.shape, alias.start)));
        let ((name, saved), shape, start) = own.or_else(by_alias)?;
        let (&[ref experts @ .., rows, columns], module) = (&shape[..], name.trim_end_matches(".weight")) else {
            return None;
        };
        let is_new = (saved.a.is_some() || saved.b.is_some()) && self.used.insert(name);
        if is_new && saved.a.is_some() != saved.b.is_some() {
            self.faults.add(
                Kind::Missing,
                &format!("{module}.lora_{}", if saved.a.is_some() { "B" } else { "A" }),
                "is missing",
            );
        }
        let (a, b, experts) = (saved.a.as_ref()?, saved.b.as_ref()?, experts.first().copied().unwrap_or(1));
        let transposed = saved.is_embedding || part.views.first() == Some(&View::Transposed);
        let (outputs, inputs) = if transposed { (columns, rows) } else { (rows, columns) };
        let rank = a.shape.first().map_or(1, |&rows| (rows / experts).max(1));
        let factors = [("A", Some(a), vec![experts * rank, inputs]), ("B", Some(b), vec![outputs, experts * rank])];
        for (role, stored, shape) in
            factors.into_iter().chain([("magnitude_vector", saved.magnitude.as_ref(), vec![outputs])])
        {
            if stored.is_some_and(|stored| !self.faults.check(&format!("{module}.lora_{role}"), stored, &shape)) {
                return None;
            }
        }

        let Adapter { alpha, alphas, rank_stabilized, .. } = self.adapter;
        let alpha = alphas.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(*alpha, |it| it.1);
        let (expert, first) = (start / (rows * columns), start / columns % rows);
        let own_outputs = if transposed { 0..outputs } else { first..first + part.shape[0] };
        Some(Lora {
            a: a.window([expert * rank..(expert + 1) * rank, 0..inputs]),
            b: b.window([own_outputs, 0..experts * rank]),
            expert,
            magnitude: saved.magnitude.clone(),
            scale: alpha / if *rank_stabilized { (rank as f64).sqrt() } else { rank as f64 },
            transposed,
        })
    }

    pub(super) fn summary(&self) -> String {
        format!("{} tensors ← {}: merged", self.used.len(), self.adapter.file)
    }

    /// A trained tensor that nothing takes would be lost in silence, so it is a fault.
    pub(super) fn into_errors(mut self) -> Vec<LoadError> {
        // T5's `shared` is only a name for the embeddings. A copy or a LoRA of it is never run, and so never trained.
        self.used.extend(self.spec.tied.iter().filter_map(|name| Some(self.names.get(name)?.0)));
        let is_lost = |name: &&String| !self.used.contains(name.as_str()) && !super::is_spare(self.spec, name);
        for name in self.adapter.saved.keys().filter(is_lost) {
            self.faults.add(Kind::Stray, name, "is adapted, and is no weight of the base model");
        }
        self.faults.into_errors()
    }
}

#[derive(Clone)]
pub(super) struct Lora {
    a: Stored,
    /// Of stacked experts, its columns are every expert's by turns.
    b: Stored,
    expert: usize,
    magnitude: Option<Stored>,
    scale: f64,
    /// Whether the weight is stored as `[inputs, outputs]`.
    transposed: bool,
}

impl Lora {
    /// In float32, so that the sum is rounded only once.
    pub(super) fn merge_into(&self, weight: Tensor) -> candle_core::Result<Tensor> {
        let read = |stored: &Stored| stored.read()?.to_dtype(DType::F32);
        let upright = |tensor: Tensor| if self.transposed { tensor.t()?.contiguous() } else { Ok(tensor) };
        let b = read(&self.b)?.reshape((self.b.shape[0], self.a.shape[0], ()))?.get_on_dim(2, self.expert)?;
        let product = (b * self.scale)?.matmul(&read(&self.a)?)?;
        let mut merged = (upright(weight.to_dtype(DType::F32)?)? + product)?;
        if let Some(magnitude) = &self.magnitude {
            merged =
                merged.broadcast_mul(&(read(magnitude)?.unsqueeze(1)? / merged.sqr()?.sum_keepdim(1)?.sqrt()?)?)?;
        }
        upright(merged)
    }
}
