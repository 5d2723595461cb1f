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
    "target_parameters",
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
        if ["pissa", "olora", "corda", "loftq", "lora_ga"]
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
        let ((), checkpoint) = LoadError::both(config.verdict(), Checkpoint::open(folder, WeightFiles::ADAPTER))?;
        Ok(Self { file: checkpoint.name, saved: by_target(checkpoint.tensors), alpha, alphas, rank_stabilized, copied })
    }

    /// The rows of the embedding, if the adapter has its own: fine-tuning often adds tokens.
    pub(crate) fn vocabulary(&self, spec: &ModelSpec) -> Option<usize> {
        let embedding = &spec.network.decoder.embedding.tokens.parts[0].name;
        let endings = spec.tied.iter().chain([embedding]).map(|name| name.trim_start_matches(spec.base_prefix));
        let own = |ending: &str| {
            self.saved.iter().filter(|(name, _)| name.ends_with(ending)).find_map(|it| it.1.whole.as_ref())
        };
        endings.filter_map(own).find_map(|table| table.shape.first().copied())
    }

    pub(super) fn patches<'a>(&'a self, spec: &'a ModelSpec, parts: &[&Part]) -> Result<Patches<'a>, LoadError> {
        let remedy = "Check that the adapter was trained on this base model (--base-model-id names another).";
        let (names, faults) =
            (Names::find(spec, parts, self.file, &self.saved)?, Faults::new(self.file, "the base model", remedy));
        Ok(Patches { adapter: self, spec, names, faults, used: HashSet::new() })
    }
}

fn by_target(tensors: BTreeMap<String, Stored>) -> BTreeMap<String, Saved> {
    let mut all: BTreeMap<String, Saved> = BTreeMap::new();
    for (name, stored) in tensors {
        let name =
            name.trim_start_matches("base_model.model.").replace(".base_layer.", ".").replace(".modules_to_save.", ".");
        let Some((module, role)) = name.split_once(".lora_") else {
            all.entry(name).or_default().whole = Some(stored);
            continue;
        };
        let (role, saved) =
            (role.split('.').next().unwrap_or(role), all.entry(format!("{module}.weight")).or_default());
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
        let candidates: Vec<_> = [&part.name].into_iter().chain(tied).filter_map(whole).collect();
        self.used.extend(candidates.iter().map(|(name, _)| name));
        let &(name, stored) = candidates.first()?;
        self.faults.check(name, stored, &part.shape);
        Some(stored.clone())
    }

    pub(super) fn lora(&mut self, part: &Part) -> Option<Lora> {
        let (name, saved) = self
            .names
            .get(&part.name)
            .or_else(|| self.names.get(&part.alias.as_ref().filter(|it| it.shape == part.shape)?.name))?;
        let (a, b, &[rows, columns]) = (saved.a.as_ref(), saved.b.as_ref(), &part.shape[..]) else { return None };
        let module = name.trim_end_matches(".weight");
        if a.is_some() != b.is_some() {
            self.faults.add(
                Kind::Missing,
                &format!("{module}.lora_{}", if a.is_some() { "B" } else { "A" }),
                "is missing",
            );
        }
        let (a, b) = a.zip(b)?;
        self.used.insert(name);
        let transposed = saved.is_embedding || part.views.first() == Some(&View::Transposed);
        let (outputs, inputs) = if transposed { (columns, rows) } else { (rows, columns) };
        let rank = a.shape.first().map_or(1, |&rank| rank.max(1));
        self.faults.check(&format!("{module}.lora_A"), a, &[rank, inputs]);
        self.faults.check(&format!("{module}.lora_B"), b, &[outputs, rank]);
        if let Some(magnitude) = &saved.magnitude {
            self.faults.check(&format!("{module}.lora_magnitude_vector"), magnitude, &[outputs]);
        }
        let Adapter { alpha, alphas, rank_stabilized, .. } = self.adapter;
        let alpha = alphas.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(*alpha, |it| it.1);
        let scale = alpha / if *rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        Some(Lora { a: a.clone(), b: b.clone(), magnitude: saved.magnitude.clone(), scale, transposed })
    }

    pub(super) fn summary(&self) -> String {
        format!("{} tensors ← {}: merged", self.used.len(), self.adapter.file)
    }

    /// A trained tensor that nothing takes would be lost in silence, so it is a fault.
    pub(super) fn into_errors(mut self) -> Vec<LoadError> {
        for name in self.adapter.saved.keys().filter(|name| !self.used.contains(name.as_str())) {
            self.faults.add(Kind::Stray, name, "is adapted, and is no weight of the base model");
        }
        self.faults.into_errors()
    }
}

#[derive(Clone)]
pub(super) struct Lora {
    a: Stored,
    b: Stored,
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
        let product = (read(&self.b)? * self.scale)?.matmul(&read(&self.a)?)?;
        let mut merged = (upright(weight.to_dtype(DType::F32)?)? + product)?;
        if let Some(magnitude) = &self.magnitude {
            merged =
                merged.broadcast_mul(&(read(magnitude)?.unsqueeze(1)? / merged.sqr()?.sum_keepdim(1)?.sqrt()?)?)?;
        }
        upright(merged)
    }
}
