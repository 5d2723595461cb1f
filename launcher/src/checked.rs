//! Everything about a model that can be known without loading its weights. Serving and `inspect` both start here.

use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;
use penstock_router::{ChatTemplate, Defaults, Tokenizer};
use penstock_shard::Model;
use penstock_source::{HubOptions, Options, Source};

use crate::flags::ModelFlags;
use crate::text::{TokenizerConfig, generation_defaults};

/// How far the weights must have come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Headers,
    Values,
}

pub struct Checked {
    pub id: String,
    pub source: Source,
    pub model: Model,
    pub text: Text,
    pub defaults: Defaults,
    /// The file that the defaults are from.
    pub defaults_file: &'static str,
}

pub struct Text {
    pub tokenizer: Tokenizer,
    pub config: TokenizerConfig,
    pub template: ChatTemplate,
}

impl Checked {
    /// It blocks, and fails with all the faults that it can see at once. Weights are downloaded only after that.
    pub fn read(flags: &ModelFlags, need: Need) -> Result<Self, LoadError> {
        let id = flags.model_id.clone().filter(|id| !id.is_empty()).ok_or_else(|| {
            let remedy = "Give --model-id (or MODEL_ID) a hub id such as google/flan-t5-small, a folder or an archive.";
            LoadError::new("no model is named", remedy)
        })?;
        let mut source = Source::find(&id, &options(flags)?)?;
        let open = |source: &Source| Model::open(&source.folders(), flags.precision());
        let early = match source.has_headers() {
            true => open(&source).map(Some),
            false => Model::check_config(&source.folders()).map(|()| None),
        };
        let (early, text) = LoadError::both(early, Text::read(&source, flags))?;
        let read_defaults = |source: &Source, model: &Model| {
            let folder = source.folder_with(|folder| {
                ["generation_config.json", "config.json"].iter().all(|it| folder.join(it).exists())
            });
            generation_defaults(folder, model.has_encoder())
        };
        early.iter().try_for_each(|model| read_defaults(&source, model).map(drop))?;

        let model = match early.filter(|_| need == Need::Headers || source.is_complete()) {
            Some(model) => model,
            None => source.download().and_then(|()| open(&source))?,
        };
        let (defaults, defaults_file) = read_defaults(&source, &model)?;
        let end_token = text.config.special_token("eos_token").and_then(|token| text.tokenizer.id_of(token));
        Ok(Self { id, source, model, defaults: defaults.or_end_token(end_token), defaults_file, text })
    }

    /// What does not keep the model from serving, but may not be what its user meant.
    pub fn warnings(&self) -> Vec<String> {
        let unused = self.model.unused_tensors();
        let unused = unused
            .first()
            .map(|first| format!("{} saved tensors are not used by this config, such as {first:?}", unused.len()));
        let template = self
            .text
            .template
            .fault()
            .map(|fault| format!("chat will be refused, since its template does not compile: {fault}"));
        let beams = self.defaults.samples_with_beams().then(|| {
            let file = self.defaults_file;
            format!(
                "{file} asks for beams that sample, so each request must choose: `do_sample` true, or false for beams"
            )
        });
        [unused, template, beams].into_iter().flatten().collect()
    }
}

impl Text {
    fn read(source: &Source, flags: &ModelFlags) -> Result<Self, LoadError> {
        let folder: &Path = source.folder_with(|folder| folder.join("tokenizer.json").exists());
        let settings = TokenizerConfig::read(folder, flags.tokenizer_config_path.as_deref())
            .and_then(|config| Ok((config.chat_template(folder)?, config)));
        let (tokenizer, (template, config)) = LoadError::both(Tokenizer::load(folder), settings)?;
        Ok(Self { tokenizer, config, template })
    }
}

fn options(flags: &ModelFlags) -> Result<Options, LoadError> {
    // Compose files often set a variable to nothing.
    let given = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
    Ok(Options {
        revision: given(&flags.revision),
        base: given(&flags.base_model_id),
        weights: given(&flags.weights_cache_override).map(PathBuf::from),
        largest_archive: flags.max_archive_bytes,
        hub: HubOptions::from_env(given(&flags.huggingface_hub_cache).map(PathBuf::from))?,
        text_files: |has| {
            ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
                .into_iter()
                .filter(|it| has(it))
                .collect()
        },
    })
}
