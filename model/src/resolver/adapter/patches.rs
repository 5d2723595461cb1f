//! Matches an adapter's tensors to one spec's weights. A tensor that no weight takes is an error.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use penstock_ops::Activation;
use penstock_protocol::LoadError;

use super::Adapter;
use super::lora::{Lora, Recent};
use super::merge::{Patch, TokenRows};
use super::saved::Saved;
use super::settings::{MERGE, is_within};
use super::ties::{is_t5, tied_modules};
use crate::checkpoint::{StoredTensor, saved_empty};
use crate::config::ADAPTER_CONFIG;
use crate::resolver::faults::{Faults, Kind};
use crate::resolver::ignored::is_spare;
use crate::resolver::names::Names;
use crate::spec::{ModelSpec, Part, View};

const ONE_SAVE: &str = "Check that adapter_config.json and the adapter's weights come from the same save.";

pub(in crate::resolver) struct Patches<'a> {
    adapter: &'a Adapter,
    spec: &'a ModelSpec,
    names: Names<'a, Saved>,
    /// See [`tied_modules`].
    tied: Vec<&'a String>,
    faults: Faults,
    /// Where the adapter is at odds with its own config. The first is enough, since every layer has the same.
    conflict: Option<LoadError>,
    used: HashSet<&'a str>,
    /// The weights whose `lora_B` has a bias that nothing has taken yet.
    loose_biases: BTreeSet<&'a str>,
    recent: Arc<Recent>,
}

impl<'a> Patches<'a> {
    pub(in crate::resolver) fn new(
        adapter: &'a Adapter,
        spec: &'a ModelSpec,
        parts: &[&Part],
    ) -> Result<Self, LoadError> {
        let Adapter { file, saved, settings, .. } = adapter;
        let is_lost = |module: &&String| {
            let mut needed = parts.iter().filter(|part| part.absent.is_none() && is_within(&part.name, module));
            needed.any(|part| !(settings.keeps_ties && spec.tied.contains(&part.name)))
                && !adapter.copies().any(|(name, _)| is_within(name, module))
        };
        let conflict = settings.modules_to_save.iter().find(is_lost).map(|module| {
            saved_empty(format!(
                "{file} was saved without `{module:.200}`, which {ADAPTER_CONFIG} lists in `modules_to_save`"
            ))
        });
        let remedy = "Check that the adapter was trained on this base model (--base-model-id names another).";
        Ok(Self {
            adapter,
            spec,
            names: Names::find(spec, parts, file, saved)?,
            tied: tied_modules(spec),
            faults: Faults::new(file, "the base model", remedy),
            conflict,
            used: HashSet::new(),
            recent: Arc::default(),
            loose_biases: saved.iter().filter(|(_, it)| it.b_bias.is_some()).map(|(name, _)| name.as_str()).collect(),
        })
    }

    fn refuse(&mut self, name: &str, fault: &str, remedy: &str) {
        let cause = format!("in {}, `{name:.200}` {fault}", self.adapter.file);
        self.conflict.get_or_insert(LoadError::new(cause, remedy));
    }

    /// The adapter's own copy of `part`, or of a tensor that is still tied to it.
    pub(in crate::resolver) fn replacement(&mut self, part: &Part) -> Option<StoredTensor> {
        let settings = &self.adapter.settings;
        let stay_tied = settings.keeps_ties && !self.tied.is_empty();
        let is_copied =
            |name: &str| !stay_tied && settings.modules_to_save.iter().any(|module| is_within(name, module));
        let tied = self.spec.tied.iter().filter(|_| self.spec.tied.contains(&part.name));
        let whole = |name: &String| self.names.get(name).and_then(|(name, saved)| Some((name, saved.whole.as_ref()?)));
        let original = |name: &String| self.names.get(name).and_then(|(name, it)| Some((name, it.original.as_ref()?)));
        let copies = part.whole_names().chain(tied.clone().filter(|name| !is_copied(name))).filter_map(whole);
        let candidates: Vec<_> = copies.chain(tied.filter_map(original)).collect();
        self.used.extend(candidates.iter().map(|(name, _)| name));
        let &(name, stored) = candidates.first()?;
        self.faults.check(name, stored, &part.shape);
        Some(stored.clone())
    }

    pub(in crate::resolver) fn patch(&mut self, part: &Part) -> Patch {
        Patch { rows: self.token_rows(part), lora: self.lora(part), shift: self.shift(part) }
    }

    /// The part's own trained token rows, or else those of the input embedding, which PEFT shares with everything tied
    /// to it.
    fn token_rows(&mut self, part: &Part) -> Option<TokenRows> {
        let settings = &self.adapter.settings;
        let trained = |name: &String| self.names.get(name).and_then(|(name, it)| Some((name, it.rows.as_ref()?)));
        let listed = |(name, values): (&'a str, &'a StoredTensor)| Some((name, values, settings.tokens_of(name)?));
        let tied = self.tied.iter().copied().filter(|_| self.tied.contains(&&part.name));
        let group: Vec<_> = tied.filter_map(trained).filter_map(listed).collect();
        let shared = match settings.lists_tokens_by_module() {
            false => group.first().copied(),
            // PEFT unties modules for which different tokens are listed.
            true if group.iter().any(|it| it.2 != group[0].2) => None,
            true => group.first().and(self.tied.first()).and_then(|name| trained(name)).and_then(listed),
        };
        let own = part.whole_names().find_map(trained);
        self.used.extend(own.map(|(name, _)| name));
        // The input embedding is `shared` in BART, and the encoder's table in Marian.
        let is_unclear = settings.lists_tokens_by_module() && shared.is_none() && !is_t5(self.spec);
        if let Some((name, ..)) = group.iter().find(|it| is_unclear && it.0.contains("encoder.embed_tokens")) {
            let fault =
                "has its own entry in `trainable_token_indices`, which Penstock does not implement for tied tables";
            self.refuse(name, fault, "Train with one list of tokens for the whole model.");
            return None;
        }
        let (Some((name, values, tokens)), &[rows, width]) = (own.and_then(listed).or(shared), &part.shape[..]) else {
            self.refuse(
                own?.0,
                &format!("has trained rows, and {ADAPTER_CONFIG} lists no `trainable_token_indices` for it"),
                ONE_SAVE,
            );
            return None;
        };
        self.used.insert(name);
        if let Some(token) = tokens.iter().find(|&&token| token >= rows) {
            self.refuse(
                name,
                &format!(
                    "has a trained row for the token {token} (`trainable_token_indices`), in a table of {rows} rows"
                ),
                "If tokens were added, save the adapter with `save_embedding_layers=True`, or give --base-model-id the \
                 resized base.",
            );
            return None;
        }
        let shown = format!("{}.trainable_tokens_delta", name.trim_end_matches(".weight"));
        let fits = self.faults.check(&shown, values, &[tokens.len(), width]);
        fits.then(|| TokenRows { tokens: tokens.to_vec(), values: values.clone() })
    }

    fn shift(&mut self, part: &Part) -> Option<(StoredTensor, f64)> {
        let (name, saved) = self.names.get(&format!("{}.weight", part.name.strip_suffix(".bias")?))?;
        let (bias, module) = (saved.b_bias.as_ref()?, name.trim_end_matches(".weight"));
        self.loose_biases.remove(name);
        let scale = self.adapter.settings.scale(name, *saved.a.as_ref()?.shape.first()?);
        self.faults.check(&format!("{module}.lora_B.bias"), bias, &part.shape).then(|| (bias.clone(), scale))
    }

    fn lora(&mut self, part: &Part) -> Option<Lora> {
        let own = self.names.get(&part.name).map(|found| (found, &part.shape, 0));
        let by_alias =
            || part.alias.as_ref().and_then(|alias| Some((self.names.get(&alias.name)?, &alias.shape, alias.start)));
        let ((name, saved), shape, start) = own.or_else(by_alias).filter(|((_, saved), ..)| saved.has_lora())?;
        let (&[ref experts @ .., rows, columns], module) = (&shape[..], name.trim_end_matches(".weight")) else {
            return None;
        };
        self.used.insert(name);
        self.check_whole(module, saved);
        let (a, b, count) = (saved.a.as_ref()?, saved.b.as_ref()?, experts.first().copied().unwrap_or(1));
        let transposed = match part.expert {
            // PEFT's versions differ in which side of stacked experts `A` is on. All have it on the rows for gpt-oss.
            Some(_) if rows == columns => matches!(self.spec.network.main.activation, Activation::ClampedSwiglu { .. }),
            Some(_) => a.shape.get(1) == Some(&rows),
            None => saved.is_embedding || part.views.first() == Some(&View::Transposed),
        };
        let (outputs, inputs) = if transposed { (columns, rows) } else { (rows, columns) };
        let rank = a.shape.first().map_or(1, |&rows| (rows / count).max(1));
        let factors = [("A", Some(a), vec![count * rank, inputs]), ("B", Some(b), vec![outputs, count * rank])];
        for (role, stored, shape) in
            factors.into_iter().chain([("magnitude_vector", saved.magnitude.as_ref(), vec![outputs])])
        {
            if stored.is_some_and(|stored| !self.faults.check(&format!("{module}.lora_{role}"), stored, &shape)) {
                return None;
            }
        }
        // PEFT may raise the rank of stacked experts by itself.
        if experts.is_empty() && !self.adapter.settings.allows_rank(rank) {
            self.refuse(module, &format!("has the rank {rank}, which is neither `r` nor in `rank_pattern`"), ONE_SAVE);
        }

        // A row's length would have to be taken over several parts.
        if saved.magnitude.is_some() && (!experts.is_empty() || *shape != part.shape) {
            let whole = if experts.is_empty() { "a table that is saved in parts" } else { "stacked experts" };
            self.refuse(module, &format!("has DoRA on {whole}"), MERGE);
        }

        let (magnitude, scale) = (saved.magnitude.clone(), self.adapter.settings.scale(name, rank));
        let (module, recent) = (name.into(), self.recent.clone());
        let lora = Lora {
            module,
            a: a.clone(),
            b: b.clone(),
            recent,
            first_output: 0,
            expert: 0,
            magnitude,
            scale,
            transposed,
        };
        // One patch serves all the parts of a stacked tensor, and each takes its own share as it is read.
        if part.expert.is_some() {
            return Some(lora);
        }
        let (expert, first) = (start / (rows * columns), start / columns % rows);
        let lora = lora.of_expert(expert, count);
        Some(match transposed {
            true => Lora { a: lora.a.window([0..rank, first..first + part.shape[0]]), ..lora },
            false => Lora { first_output: first, ..lora },
        })
    }

    /// A LoRA has both its factors, and the other tensors exactly if its config says so.
    fn check_whole(&mut self, module: &str, saved: &Saved) {
        for (role, _) in [("A", &saved.a), ("B", &saved.b)].iter().filter(|(_, stored)| stored.is_none()) {
            self.faults.add(Kind::Missing, &format!("{module}.lora_{role}"), "is missing");
        }
        let settings = &self.adapter.settings;
        for (role, stored, field, is_on) in [
            ("magnitude_vector", &saved.magnitude, "use_dora", settings.use_dora),
            ("B.bias", &saved.b_bias, "lora_bias", settings.lora_bias),
        ] {
            if stored.is_some() != is_on {
                let fault = format!(
                    "is {}, and `{field}` is {is_on} in {ADAPTER_CONFIG}",
                    if is_on { "missing" } else { "there" }
                );
                self.refuse(&format!("{module}.lora_{role}"), &fault, ONE_SAVE);
            }
        }
    }

    pub(in crate::resolver) fn summary(&self, on_codes: bool) -> String {
        let rule = if on_codes { "computed beside quantized weights, and merged into any others" } else { "merged" };
        format!("{} tensors ← {}: {rule}", self.used.len(), self.adapter.file)
    }

    /// A trained tensor that nothing takes would be lost in silence, so it is a fault.
    pub(in crate::resolver) fn into_errors(mut self) -> Vec<LoadError> {
        if let Some(name) = self.loose_biases.iter().find(|name| self.used.contains(*name)).copied() {
            let remedy = "PEFT cannot merge that either. Train without `lora_bias`, or on modules that have a bias.";
            self.refuse(name, "has a `lora_bias`, and the base has no bias there to add it to", remedy);
        }
        let has_both = |(_, saved): &(&String, &Saved)| saved.rows.is_some() && saved.magnitude.is_some();
        if let Some((name, _)) = self.adapter.saved.iter().find(has_both) {
            self.refuse(name, "has both trained rows and DoRA, which Penstock does not implement", MERGE);
        }
        // T5's `shared` is only a name for the embeddings. A copy or a LoRA of it is never run, and so never trained.
        self.used.extend(self.spec.tied.iter().filter_map(|name| Some(self.names.get(name)?.0)));
        let is_lost = |name: &&String| !self.used.contains(name.as_str()) && !is_spare(self.spec, name);
        for name in self.adapter.saved.keys().filter(is_lost) {
            self.faults.add(Kind::Stray, name, "is adapted, and is no weight of the base model");
        }
        self.faults.into_errors().into_iter().chain(self.conflict).collect()
    }
}
