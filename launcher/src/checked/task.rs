//! What the router must know of a model that classifies or embeds, from the files that transformers and
//! sentence-transformers would take it from.

use std::collections::BTreeMap;

use penstock_files::read_json_if_there;
use penstock_hub::Source;
use penstock_model::{CONFIG, ConfigFile, Model, Modules, PoolerOutput};
use penstock_protocol::LoadError;
use penstock_router::service::{Classifier, Embedder, Prompts, ScoreActivation, Task};
use penstock_tokenizer::Tokenizer;
use serde::Deserialize;
use serde_json::Value;

/// An input is read whole in one step, so a decoder's long context is used past this only if a flag asks for it.
const DEFAULT_MAX_TOKENS: usize = 8192;

/// The fields of `config.json` that describe a classifier.
#[derive(Deserialize)]
struct HeadConfig {
    id2label: Option<BTreeMap<String, Value>>,
    problem_type: Option<String>,
    /// Where a `CrossEncoder` has kept its activation, in earlier and still earlier versions.
    sentence_transformers: Option<Settings>,
    sbert_ce_default_activation_function: Option<String>,
}

#[derive(Default, Deserialize)]
struct Settings {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
    activation_fn: Option<String>,
}

#[derive(Default, Deserialize)]
struct EncoderSettings {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
    module_output_name: Option<String>,
    modality_config: Option<BTreeMap<String, Value>>,
    processing_kwargs: Option<BTreeMap<String, Value>>,
    /// What the tokenizer is loaded with, under its older and its newer name.
    tokenizer_args: Option<Value>,
    processor_kwargs: Option<Value>,
}

/// Returns the model's task, with the input length that its files ask for. They may also make the `tokenizer` lowercase
/// its texts.
pub fn task(
    source: &Source,
    model: &Model,
    tokenizer: &mut Tokenizer,
    tokenizer_length: Option<usize>,
) -> Result<(Task, Option<usize>), LoadError> {
    let Some(output) = model.output() else { return Ok((Task::Generate, tokenizer_length)) };
    let (mut settings, mut encoder) = <(Settings, EncoderSettings)>::default();
    if let Some(folder) = &output.modules_folder {
        settings = read_json_if_there(&folder.join(Modules::SETTINGS))?.unwrap_or_default();
        let folder = Modules::read(folder)?.map_or(folder.clone(), |modules| modules.encoder_folder());
        let mut files = Modules::ENCODER_SETTINGS.iter().map(|file| read_json_if_there(&folder.join(file)));
        encoder = files.find_map(Result::transpose).transpose()?.unwrap_or_default();
    }
    if let Some(name) = encoder.module_output_name.filter(|name| !output.classifies && name != "token_embeddings") {
        let cause = format!("{} sets `module_output_name` to {name:.80?}", Modules::ENCODER_SETTINGS[0]);
        return Err(LoadError::new(cause, "Penstock pools the encoder's `token_embeddings`."));
    }
    if encoder.processing_kwargs.is_some_and(|fields| !fields.is_empty()) {
        let cause =
            format!("{} has `processing_kwargs`, which Penstock does not implement", Modules::ENCODER_SETTINGS[0]);
        return Err(LoadError::new(cause, "Remove the field. `max_seq_length` there sets where a text is cut."));
    }
    if encoder.modality_config.is_some_and(|modalities| modalities.contains_key("message")) {
        return Err(LoadError::new(
            format!(
                "`modality_config` in {} has `message`, so sentence-transformers puts each text through the chat \
                 template, which Penstock does not implement",
                Modules::ENCODER_SETTINGS[0]
            ),
            "Remove `message` there, and send each text as the template would render it.",
        ));
    }
    tokenizer.add_source_language_to_pairs();
    if encoder.do_lower_case == Some(true) {
        tokenizer.lower_case()?;
    }
    let given = encoder.tokenizer_args.or(encoder.processor_kwargs).and_then(|it| it["model_max_length"].as_f64());
    let length = given.filter(|&length| length < 1e9).map(|length| length as usize).or(encoder.max_seq_length);
    let length = length.filter(|&length| length > 0).or(tokenizer_length).into_iter().chain(model.positions()).min();
    let limit = length.map(|length| if model.spec.is_causal() { length.min(DEFAULT_MAX_TOKENS) } else { length });

    let by_name = settings.prompts.take().into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default()));
    let prompts = Prompts { by_name: by_name.collect(), default: settings.default_prompt_name.take() };
    if let Some(name) = prompts.default.as_ref().filter(|&name| !prompts.by_name.contains_key(name)) {
        let cause = format!("in {}, `default_prompt_name` is {name:.80?}, which `prompts` lacks", Modules::SETTINGS);
        return Err(LoadError::new(cause, "Correct or remove the field."));
    }
    if output.classifies {
        let config = source.config_with(|folder| folder.join(CONFIG).exists());
        return Ok((Task::Classify(classifier(config, &output, settings, prompts)?), limit));
    }
    let dimensions = settings.truncate_dim.map_or(output.len, |count| count.clamp(1, output.len));
    let embedder = Embedder {
        dimensions,
        normalizes: output.is_normalized,
        is_normalized: output.is_normalized && dimensions == output.len,
        length: length.filter(|_| output.modules_folder.is_some()),
        prompts,
        pools_prompt: output.pools_prompt,
    };
    Ok((Task::Embed(embedder), limit))
}

fn classifier(
    config: &ConfigFile,
    output: &PoolerOutput,
    settings: Settings,
    prompts: Prompts,
) -> Result<Classifier, LoadError> {
    let config: HeadConfig = serde_json::from_value(config.fields()?.into()).map_err(|error| {
        let cause = format!("cannot read the classifier's fields of {CONFIG}: {:.400}", error.to_string());
        LoadError::new(cause, "Correct `id2label` or `problem_type`, or save the model again.")
    })?;
    // An adapter's head may have other labels than its base's config names.
    let names = config.id2label.filter(|names| names.len() == output.len);
    let label = |index: usize| match names.as_ref().map(|names| names.get(&index.to_string())) {
        None => Ok(format!("LABEL_{index}")),
        Some(Some(Value::String(name))) => Ok(name.clone()),
        Some(Some(other)) => Ok(other.to_string()),
        Some(None) => Err(LoadError::new(
            format!("in config.json, `id2label` has no label for {index}"),
            format!("Give it the keys 0 to {}, in the order that the model was trained with.", output.len - 1),
        )),
    };
    let activation = match config.problem_type.as_deref() {
        Some("regression") => ScoreActivation::None,
        Some("multi_label_classification") => ScoreActivation::Sigmoid,
        _ if output.len == 1 => ScoreActivation::Sigmoid,
        _ => ScoreActivation::Softmax,
    };
    let older = config.sentence_transformers.and_then(|it| it.activation_fn);
    let named = settings.activation_fn.or(older).or(config.sbert_ce_default_activation_function);
    let rerank_activation = match named.as_deref().and_then(|class| class.rsplit('.').next()) {
        Some("Identity") => ScoreActivation::None,
        Some(other) if other != "Sigmoid" && output.len == 1 => {
            let cause = format!("the cross-encoder's activation is {other:.80?}, which Penstock does not implement");
            return Err(LoadError::new(cause, "Save it with `activation_fn` set to torch's Sigmoid or Identity."));
        }
        _ => ScoreActivation::Sigmoid,
    };
    let labels = (0..output.len).map(label).collect::<Result<_, _>>()?;
    Ok(Classifier { labels, activation, rerank_activation, prompts, end_token: output.end_token })
}
