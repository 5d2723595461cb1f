//! Everything about a model that can be known without loading its weights. Serving and `inspect` both start here.

mod images;
mod speech;
mod task;

use std::path::PathBuf;
use std::sync::Arc;

use penstock_hub::{HubOptions, Mmproj, Options, Source};
use penstock_model::{Capacity, Machine, Model, ModelKind};
use penstock_protocol::LoadError;
use penstock_router::adapters::AdapterStore;
use penstock_router::service::{Defaults, ModelFacts, Task, TemplateTraits, Validator};
use penstock_scheduler::Speculation;
use penstock_tokenizer::Tokenizer;

pub use self::speech::check_room;
use self::task::task;
use crate::adapters::Store;
use crate::cli::flags::{LimitFlags, ModelFlags};
use crate::generation::{end_with_tokenizers, generation_defaults};
use crate::limits::derive;
use crate::speculation::{DraftModel, SpeculationFlags};
use crate::text::Text;

/// A draft model whose step costs more than this share gains nothing unless it is nearly always right.
const COSTLY_DRAFT: f32 = 0.6;

/// How much of the weight files must be on this machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Headers,
    Values,
}

pub struct Checked {
    pub id: String,
    pub source: Source,
    pub model: Model,
    pub task: Task,
    pub draft: Option<DraftModel>,
    /// Its budget has been taken from the capacity.
    pub adapters: Option<Store>,
    pub validator: Validator,
    /// What the validator's limits were derived from.
    pub capacity: Capacity,
    pub speculation: Speculation,
    /// These do not keep the model from serving, but may not be what its user meant.
    pub warnings: Vec<String>,
}

impl Checked {
    /// It blocks, and reports all the errors that it can see at once. Weights are downloaded only after that, unless
    /// they have no headers to check first.
    pub fn read(flags: &ModelFlags, limits: &LimitFlags, need: Need, machine: Machine) -> Result<Self, LoadError> {
        Self::read_with(flags, &SpeculationFlags::default(), limits, need, machine)
    }

    /// As [`Checked::read`], with the draft model that `speculation` may name.
    pub fn read_with(
        flags: &ModelFlags,
        speculation: &SpeculationFlags,
        limits: &LimitFlags,
        need: Need,
        machine: Machine,
    ) -> Result<Self, LoadError> {
        let id = flags.model_id.clone().filter(|id| !id.is_empty()).ok_or_else(|| {
            let remedy = "Give --model-id (or MODEL_ID) a hub id such as google/flan-t5-small, a folder, an archive \
                          or a GGUF file.";
            LoadError::new("no model is named", remedy)
        })?;
        let quantization = flags.quantization()?;
        let kv_cache_dtype = flags.kv_cache_dtype()?;
        let mut source =
            Source::find(&id, &Options { mmproj: images::mmproj(flags, &limits.images)?, ..options(flags)? })?;
        source.config_mut().overrides.clone_from(&flags.hf_overrides);
        let open = |source: &Source| {
            let model =
                Model::open_with(&source.folders(), source.config(), flags.precision())?.quantized(quantization);
            let model = model.with_kv_cache(kv_cache_dtype);
            Ok(if machine.on_gpu { model.on_gpu() } else { model })
        };
        let early = source.has_headers().then(|| open(&source)).transpose();
        let defaults = Model::kind_in(&source.folders(), source.config()).and_then(|kind| match kind {
            ModelKind::Pooling => Ok((kind, Defaults::default())),
            _ => Ok((kind, generation_defaults(&source, flags, kind == ModelKind::EncoderDecoder)?)),
        });
        let text = Text::read(&source, flags.tokenizer_config_path.as_deref());
        let (early, ((kind, mut defaults), Text { mut tokenizer, config, template, processor_template })) =
            LoadError::both(early, LoadError::both(defaults, text))?;
        defaults.template_variables.clone_from(&flags.default_chat_template_kwargs);
        let named = speculation.draft_model((kind, &tokenizer), options(flags)?, open)?;
        let mut model = early.map_or_else(|| source.download().and_then(|()| open(&source)), Ok)?;
        speech::check_draft(&model, named.is_some())?;
        flags.check_quantize(model.saved_quantization())?;

        if let Some(eos_token) = config.special_token("eos_token").and_then(|token| tokenizer.id_of(token)) {
            end_with_tokenizers(&mut defaults, flags, eos_token);
        }
        let mut image_warnings = Vec::new();
        let mut images = images::read(&source, &mut model, &limits.images, (&tokenizer, &config), &mut image_warnings)?;
        let fits = |model: &Model, head: Option<&Model>| {
            derive(limits, &Capacity::of(model, head, config.max_length(), machine)?).map(drop)
        };
        if images.is_ok()
            && let Some(cause) = images::leave_out_unless_it_fits(&mut model, |model| fits(model, None))
        {
            image_warnings.push(format!("images are refused: {cause}"));
            images = Err(cause);
        }
        let mut draft = speculation.choose(named, &mut model, fits);
        let draft_model = draft.as_ref().map(|draft| &draft.model);
        let speculation = speculation.settings(&model, draft_model, &tokenizer, machine);
        let (task, length) = match speech::transcriber(&source, &model, &defaults, &tokenizer)? {
            Some(transcriber) => (Task::Transcribe(Arc::new(transcriber)), None),
            None => task(&source, &model, &mut tokenizer, config.max_length())?,
        };
        let mut capacity = Capacity::of(&model, draft_model, length, machine)?;
        let template = processor_template.filter(|_| images.is_ok()).unwrap_or(template);
        let template = flags.chat_template().map_or(template, |source| config.substitute_chat_template(source.into()));
        let template = if flags.allow_special_tokens_in_chat { template.allowing_special_tokens() } else { template };
        let template = match images.as_ref().map(|reader| &reader.processor.tokens) {
            Ok(tokens) => template.with_image_tokens(&tokens.placeholder, &tokens.row),
            Err(_) => template,
        };
        let mut adapters = None;
        if flags.adapters.names_any() {
            if source.folders().adapter.is_some() {
                let cause = format!("{id} is itself an adapter, and requests cannot choose others on top of it");
                return Err(LoadError::new(cause, "Give --model-id the base, and name all its adapters beside it."));
            }
            // An adapter's copies of the base's tensors are compared with their values.
            if need == Need::Values {
                source.download()?;
                model = open(&source)?;
            }
            let labels = if let Task::Classify(classifier) = &task { &classifier.labels[..] } else { &[] };
            let read = || {
                Store::read(&flags.adapters, options(flags)?, (open(&source)?, labels), (machine, capacity.spare_bytes))
            };
            adapters = source.is_complete().then(read).transpose()?;
            capacity.spare_bytes -= adapters.as_ref().map_or(0, Store::budget);
        }
        let (limits, batch) = derive(limits, &capacity)?;
        check_room(&model, &limits)?;
        let facts =
            ModelFacts { input_vocabulary: model.input_vocabulary(), output_vocabulary: model.output_vocabulary() };
        let (tokenizer, traits) = (Arc::new(tokenizer), TemplateTraits::default());
        let mut validator = Validator { tokenizer, template, traits, images, defaults, model: facts, limits, batch };
        validator.fit_images();
        validator.check_defaults()?;
        if need == Need::Values && !source.is_complete() {
            model = source.download().and_then(|()| open(&source))?;
        }
        draft.iter_mut().filter(|_| need == Need::Values).try_for_each(DraftModel::download)?;
        let warnings = [warnings(&model, &validator, &speculation), image_warnings].concat();
        Ok(Self { id, source, model, task, draft, adapters, validator, capacity, speculation, warnings })
    }
}

fn warnings(model: &Model, validator: &Validator, speculation: &Speculation) -> Vec<String> {
    let unused = match model.unused_tensors() {
        [] => None,
        [only] => Some(format!("the saved tensor {only:?} is not used by this config")),
        all @ [first, ..] => {
            Some(format!("{} saved tensors are not used by this config, such as {first:?}", all.len()))
        }
    };
    let template =
        validator.template.fault().map(|fault| format!("chat is refused: its template does not compile: {fault}"));
    let beams = validator.defaults.samples_with_beams().then(|| {
        let origin = &validator.defaults.origin;
        format!("{origin} asks for beams that sample, so each request must set `do_sample`: false for beams")
    });
    let draft = speculation.model_cost.filter(|&cost| cost > COSTLY_DRAFT && !speculation.model_is_head).map(|cost| {
        format!("a step of the draft model costs {:.0}% of the served model's, so it will seldom be used", 100.0 * cost)
    });
    // A GGUF file that names its pooling has no modules either, and it normalizes.
    let pooling =
        model.output().filter(|it| !it.classifies && it.modules_folder.is_none() && !it.is_normalized).map(|_| {
            "the model has no classifier and no modules.json, so it embeds a text as the mean of its tokens".to_owned()
        });
    let uncached = model
        .kv_cache_dtype()
        .filter(|_| model.kind() == ModelKind::Pooling)
        .map(|_| "a model that embeds or classifies keeps no KV cache, so --kv-cache-dtype changes nothing".to_owned());
    [unused, uncached, template, beams, draft, pooling].into_iter().flatten().collect()
}

fn options(flags: &ModelFlags) -> Result<Options, LoadError> {
    // Compose files often set a variable to nothing.
    let given = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
    Ok(Options {
        revision: given(&flags.revision),
        base: given(&flags.base_model_id),
        weights: given(&flags.weights_cache_override).map(PathBuf::from),
        mmproj: Mmproj::None,
        largest_archive: flags.max_archive_bytes,
        hub: HubOptions::from_env(given(&flags.huggingface_hub_cache).map(PathBuf::from))?,
        text_files: |has| Tokenizer::files(has),
    })
}
