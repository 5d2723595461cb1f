//! A model's tokenizer and chat template, from an adapter's folder, from its own or from its GGUF file.

use std::path::Path;

use penstock_hub::Source;
use penstock_protocol::LoadError;
use penstock_tokenizer::{ChatTemplate, Tokenizer, TokenizerConfig};

pub struct Text {
    pub tokenizer: Tokenizer,
    pub config: TokenizerConfig,
    pub template: ChatTemplate,
    /// It takes the place of `template` if the server reads images.
    pub processor_template: Option<ChatTemplate>,
}

impl Text {
    /// A `substitute` stands in for the model's `tokenizer_config.json`.
    pub fn read(source: &Source, substitute: Option<&Path>) -> Result<Self, LoadError> {
        if let Some(metadata) = source.metadata_unless(Tokenizer::is_in)? {
            let (tokenizer, config) =
                (Tokenizer::from_gguf(&metadata)?, TokenizerConfig::from_gguf(&metadata, substitute)?);
            return Ok(Self { tokenizer, template: config.inline_chat_template(), processor_template: None, config });
        }
        let folder = source.folder_with(Tokenizer::is_in);
        let model_config = source.config_with(Tokenizer::is_in).fields_if_there()?;
        let settings = TokenizerConfig::read(folder, &model_config, substitute)
            .and_then(|config| Ok((config.chat_template(folder)?, config)));
        // A trainer often saves the tokenizer once, above its checkpoints.
        let point_to_parent =
            |error: LoadError| match folder.parent().filter(|it| Tokenizer::is_in(it) && !Tokenizer::is_in(folder)) {
                Some(parent) => LoadError {
                    remedy: format!("Copy the tokenizer's files there from {}.", parent.display()),
                    ..error
                },
                None => error,
            };
        let (tokenizer, (template, config)) =
            LoadError::both(Tokenizer::load(folder, &model_config).map_err(point_to_parent), settings)?;
        let has_tower = source.config().fields_if_there()?.contains_key("vision_config");
        let processor_template = has_tower.then(|| config.processor_chat_template(folder)).transpose()?;
        Ok(Self { tokenizer, config, template, processor_template })
    }
}
