//! What `adapter_config.json` says.

use std::collections::BTreeMap;
use std::path::Path;

use penstock_files::read_json;
use penstock_protocol::LoadError;
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::config::{ADAPTER_CONFIG, Config};

pub(super) const MERGE: &str = "Merge the adapter in Python, with `merge_and_unload`, and serve the result.";

/// Under these settings, an adapter cannot be merged as a low-rank update of its base's weights.
const UNSUPPORTED: &[&str] = &["layer_replication", "alora_invocation_tokens"];

/// PEFT turns each variant of LoRA on with a `use_…` or a `…_config`. These are applied here, or matter only to
/// training.
const KNOWN_VARIANTS: &[&str] = &[
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "monteclora_config",
    "runtime_config",
    "velora_config",
];

/// The named initializations that leave the base's weights as they are.
const PLAIN_INITIALIZATIONS: &[&str] = &["gaussian", "eva", "orthogonal", "mica", "nora"];

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a list of token ids, or one for each module")]
enum TokenIndices {
    OfTheEmbedding(Vec<usize>),
    ByModule(BTreeMap<String, Vec<usize>>),
}

#[derive(Clone)]
pub(super) struct Settings {
    /// An adapter that is not a LoRA has only trained token rows.
    pub(super) is_lora: bool,
    alpha: f64,
    /// Other alphas, for the modules whose names match.
    alphas: Vec<(Regex, f64)>,
    /// `r` and those of `rank_pattern`.
    ranks: Option<Vec<usize>>,
    rank_stabilized: bool,
    pub(super) use_dora: bool,
    pub(super) lora_bias: bool,
    pub(super) modules_to_save: Vec<String>,
    /// Whether copies of tied modules stayed tied.
    pub(super) keeps_ties: bool,
    /// Tensors that are adapted by their own names, and not their modules'.
    target_parameters: Vec<String>,
    token_indices: Option<TokenIndices>,
}

impl Settings {
    pub(super) fn read(folder: &Path) -> Result<Self, LoadError> {
        let fields: Map<String, Value> = read_json(&folder.join(ADAPTER_CONFIG))?;
        let is_variant = |name: &&str| name.starts_with("use_") || name.ends_with("_config");
        let variants = fields.keys().map(String::as_str).filter(is_variant).filter(|it| !KNOWN_VARIANTS.contains(it));
        let config = Config::new(ADAPTER_CONFIG, fields.clone());
        let kind = config.text("peft_type", "");
        if !["LORA", "TRAINABLE_TOKENS"].contains(&&*kind) {
            config.unsupported("peft_type", MERGE);
        }
        let unsupported = UNSUPPORTED.iter().copied().chain(variants);
        unsupported.filter(|field| config.is_on(field)).for_each(|field| config.unsupported(field, MERGE));
        let initialization = config.peek("init_lora_weights").and_then(Value::as_str).map(str::to_lowercase);
        if initialization.is_some_and(|it| !PLAIN_INITIALIZATIONS.contains(&&*it)) {
            config.unsupported("init_lora_weights", &format!("That method changes the base's weights too. {MERGE}"));
        }

        let alphas = config
            .or("alpha_pattern", Map::new())
            .into_iter()
            .map(|(pattern, alpha)| Some((Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok()?, alpha.as_f64()?)));
        let alphas = alphas.collect::<Option<_>>().unwrap_or_else(|| {
            config.invalid("alpha_pattern", "it must map regular expressions to numbers");
            Vec::new()
        });
        let other_ranks = config.or("rank_pattern", BTreeMap::<String, usize>::new()).into_values();
        let is_lora = kind == "LORA";
        let settings = Self {
            is_lora,
            alpha: config.or("lora_alpha", 8.0),
            alphas,
            ranks: config.optional("r").map(|rank| other_ranks.chain([rank]).collect()),
            rank_stabilized: config.or("use_rslora", false),
            use_dora: config.or("use_dora", false),
            lora_bias: config.or("lora_bias", false),
            modules_to_save: config.or("modules_to_save", Vec::new()),
            keeps_ties: config.or("ensure_weight_tying", false),
            target_parameters: config.or("target_parameters", Vec::new()),
            token_indices: config.optional(if is_lora { "trainable_token_indices" } else { "token_indices" }),
        };
        config.finish().map(|()| settings)
    }

    /// Whether the stacked experts' `down_proj` is among the targets.
    pub(super) fn adapts_down(&self) -> bool {
        self.target_parameters.iter().any(|target| target.ends_with("down_proj"))
    }

    pub(super) fn scale(&self, tensor: &str, rank: usize) -> f64 {
        let is_target = self.target_parameters.iter().any(|target| is_within(&format!("{tensor}."), target));
        let key = if is_target { tensor } else { tensor.trim_end_matches(".weight") };
        let alpha = self.alphas.iter().find(|(pattern, _)| pattern.is_match(key)).map_or(self.alpha, |it| it.1);
        alpha / if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }
    }

    pub(super) fn allows_rank(&self, rank: usize) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.contains(&rank))
    }

    pub(super) fn trains_tokens(&self) -> bool {
        match &self.token_indices {
            Some(TokenIndices::OfTheEmbedding(ids)) => !ids.is_empty(),
            Some(TokenIndices::ByModule(modules)) => modules.values().any(|ids| !ids.is_empty()),
            None => false,
        }
    }

    pub(super) fn lists_tokens_by_module(&self) -> bool {
        matches!(self.token_indices, Some(TokenIndices::ByModule(_)))
    }

    /// The tokens whose rows were trained in the table called `tensor`.
    pub(super) fn tokens_of(&self, tensor: &str) -> Option<&[usize]> {
        match self.token_indices.as_ref()? {
            TokenIndices::OfTheEmbedding(ids) => Some(ids),
            TokenIndices::ByModule(modules) => {
                modules.iter().find(|(module, _)| is_within(tensor, module)).map(|(_, ids)| &ids[..])
            }
        }
    }
}

/// Whether `tensor` belongs to a module that PEFT would find by the name `module`.
pub(super) fn is_within(tensor: &str, module: &str) -> bool {
    format!(".{tensor}").contains(&format!(".{module}."))
}
