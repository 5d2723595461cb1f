//! What the saved tensors say of a model's head. A `state_dict` or an adapter is often saved beside the base model's
//! config, which knows nothing of it.

use std::collections::BTreeMap;

use penstock_protocol::LoadError;
use serde_json::Value;

use super::declared::without_the_head;
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::config::Config;
use crate::families::classes::{self, CLASSIFIER, ENCODER, is_saved_as};
use crate::families::heads::labels;
use crate::families::{self, FamilyKind};
use crate::resolver::Adapter;
use crate::spec::{Head, ModelSpec};

/// Modules that make a score of a model's output, in transformers and in the trainers of reward models.
const HEADS: [&str; 7] =
    ["classification_head", "classifier", "qa_outputs", "regression_head", "reward_head", "score", "score_head"];
/// These give one value for a token.
const VALUE_HEADS: [&str; 2] = ["v_head", "value_head"];
/// TRL leaves this beside a policy that it has trained to generate.
const CRITIC: &str = "v_head.summary.";
const LANGUAGE_HEADS: [&str; 3] = ["lm_head.weight", "embed_out.weight", "final_logits_bias"];
/// The modules that hold a family's layers, and its tables that do not have "embed" in their names.
const BODY: [&str; 7] = ["block", "h", "layer", "layers", "shared", "wpe", "wte"];

/// Whether `name` is `ending`, after any prefix.
fn is_named(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

fn has_language_head(checkpoint: &Checkpoint) -> bool {
    checkpoint.tensors.keys().any(|name| LANGUAGE_HEADS.iter().any(|head| is_named(name, head)))
}

fn is_outside_body(name: &str) -> bool {
    !name.split('.').any(|module| BODY.contains(&module) || module.contains("embed"))
}

fn is_known_head(name: &str, stored: &StoredTensor) -> bool {
    let is_in = |heads: &[&str]| name.split('.').any(|module| heads.contains(&module));
    let gives_value = is_in(&VALUE_HEADS) && stored.shape.first() == Some(&1) && !name.contains(CRITIC);
    is_outside_body(name) && (is_in(&HEADS) || gives_value)
}

/// Makes a classifier of a model whose weights have one, and refuses those that have another known head. If the config
/// has changed, it returns what should be logged of that.
pub(crate) fn follow_saved_head(
    config: &mut Config,
    checkpoint: &Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<Option<Vec<String>>, LoadError> {
    let Some(family_kind) = families::family_kind(config).filter(|_| !is_saved_as(config, ENCODER)) else {
        return Ok(None);
    };
    let (class, is_inferred) = (classes::saved(config), !is_saved_as(config, CLASSIFIER));
    // A model that was saved to generate, with its own head for that, does so whatever else it has. So does one whose
    // adapter has made it a generator.
    let generates = class
        .as_deref()
        .is_some_and(|class| class == classes::GENERATOR || classes::generates(class) && has_language_head(checkpoint));
    let trained: Vec<(&String, &StoredTensor)> = adapter.iter().flat_map(|adapter| adapter.copies()).collect();
    let all = || trained.iter().copied().chain(checkpoint.tensors.iter().filter(|_| !generates));

    let lasts: &[&str] = match family_kind {
        FamilyKind::Encoder => &["classifier.weight", "classifier.out_proj.weight"],
        FamilyKind::Decoder => &["score.weight"],
        FamilyKind::EncoderDecoder | FamilyKind::Either => &["classification_head.out_proj.weight"],
    };
    let is_last = |name: &str| lasts.iter().any(|last| is_named(name, last));
    let Some(&[rows, _]) = all().find(|(name, _)| is_last(name)).map(|(_, stored)| &stored.shape[..]) else {
        let other = all().find(|(name, stored)| is_inferred && is_known_head(name, stored));
        return other.map_or(Ok(None), |(name, _)| Err(unknown_head(name, family_kind)));
    };
    // Only a decoder's token classifier has a bias there.
    if let Some((name, _)) = all().find(|(name, _)| family_kind == FamilyKind::Decoder && is_named(name, "score.bias"))
    {
        return Err(unknown_head(name, family_kind));
    }
    if is_inferred {
        check_inference(config, family_kind)?;
    }
    if trained.iter().any(|(name, _)| is_last(name)) || labels(config).is_none() {
        config.set("id2label", ());
        config.set("num_labels", rows);
    }
    config.set("architectures", [CLASSIFIER]);
    let note =
        format!("the weights have a classifier that config.json does not name, so it is read as a `…{CLASSIFIER}`");
    Ok(Some(is_inferred.then_some(note).into_iter().collect()))
}

/// Refuses to take a classifier that the config does not name for transformers' own, if the config speaks against that.
fn check_inference(config: &Config, family_kind: FamilyKind) -> Result<(), LoadError> {
    let model_type = config.text("model_type", "");
    let is_own = |class: &String| class != classes::GENERATOR && !classes::is_stock(class, &model_type);
    if let Some(class) = classes::saved(config).filter(is_own) {
        return Err(LoadError::new(
            format!(
                "the weights have a classifier, but config.json's `architectures` names {class:.80?}, which is no class \
                 of transformers, so what that classifier reads is not known"
            ),
            format!(
                "If the class computes what transformers' `…{CLASSIFIER}` does, name that one in `architectures`. \
                 Otherwise train the head in that class, or save the model without it."
            ),
        ));
    }
    let names: BTreeMap<String, Value> = config.or("id2label", BTreeMap::new());
    let has = |tag: &str| names.values().filter_map(Value::as_str).any(|name| name.starts_with(tag));
    if has("B-") && has("I-") {
        let cause = "the weights have a classifier, and the labels in config.json's `id2label` are the B- and I- tags of \
                     token classification, which Penstock does not serve";
        return Err(LoadError::new(cause, without_the_head(family_kind)));
    }
    Ok(())
}

/// Refuses a classifier whose last layer was not saved, which transformers would fill with random weights.
pub(crate) fn require_classifier(
    spec: &ModelSpec,
    checkpoint: &Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<(), LoadError> {
    let Head::Labels(pooler) = &spec.network.head else { return Ok(()) };
    let Some(last) = pooler.matrices().last().filter(|_| spec.is_causal()) else { return Ok(()) };
    let (last, trained) = (&last.parts[0].name, adapter.iter().flat_map(|adapter| adapter.copies()));
    if trained.chain(&checkpoint.tensors).any(|(name, _)| is_named(name, last)) {
        return Ok(());
    }
    let module = last.split('.').next().unwrap_or(last);
    Err(LoadError::new(
        format!("the model is a sequence classifier, and its weights have no `{last}`"),
        format!(
            "Save the model with its head (AutoModelForSequenceClassification), or an adapter with `{module}` in \
             `modules_to_save`. If it was trained to generate, correct `architectures` or the adapter's `task_type`."
        ),
    ))
}

/// Refuses a model that only by default generates or embeds, if one of its `unused` tensors is a head of any name: a
/// matrix outside the layers that takes the model's output.
pub(crate) fn check_unused(
    config: &Config,
    spec: &ModelSpec,
    checkpoint: &Checkpoint,
    unused: &[String],
) -> Result<(), LoadError> {
    let is_meant = match spec.network.head {
        Head::Labels(_) => true,
        // Its modules or its adapter have made it an embedder.
        Head::Embedding(_) => classes::saved(config).is_some_and(|class| class == ENCODER),
        Head::Tokens(_) => {
            has_language_head(checkpoint) || classes::saved(config).is_some_and(|class| classes::generates(&class))
        }
    };
    let takes_output =
        |stored: &StoredTensor| matches!(stored.shape[..], [_, inputs] if inputs.is_multiple_of(spec.hidden_size()));
    let is_head = |name: &&String| is_outside_body(name) && checkpoint.tensors.get(*name).is_some_and(takes_output);
    let head = unused.iter().filter(|_| !is_meant).find(is_head);
    head.zip(families::family_kind(config)).map_or(Ok(()), |(name, family_kind)| Err(unknown_head(name, family_kind)))
}

fn unknown_head(name: &str, family_kind: FamilyKind) -> LoadError {
    let cause = format!("the weights have {name:.200?}, which is part of a head that Penstock does not serve");
    LoadError::new(cause, without_the_head(family_kind))
}
