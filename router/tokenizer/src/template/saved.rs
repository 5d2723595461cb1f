//! Finds a model's chat template in the files that it may be saved in.

use std::path::Path;

use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use super::{ChatTemplate, Template};
use crate::files::{self, read_json_or_default, read_text};
use crate::settings::{TokenizerConfig, token_text};

impl TokenizerConfig {
    pub fn chat_template(&self, folder: &Path) -> Result<ChatTemplate, LoadError> {
        let source = |name: &str, file: &str| -> Result<Option<String>, LoadError> {
            let is_replaced = self.substituted && named_template(&self.fields, "default").is_some();
            match named_template(&self.fields, name) {
                inline if is_replaced => Ok(inline),
                _ if folder.join(file).exists() => read_text(&folder.join(file)).map(Some),
                _ if folder.join(files::TEMPLATE).exists() => Ok(None),
                None => Ok(named_template(&read_json_or_default(&folder.join(files::PROCESSOR_TEMPLATE))?, name)),
                inline => Ok(inline),
            }
        };
        Ok(self.template(source("default", files::TEMPLATE)?, source("tool_use", files::TOOL_TEMPLATE)?))
    }

    /// As [`TokenizerConfig::chat_template`], for a model that has a processor. Transformers 4 saved that one's template
    /// apart, and the tokenizer's own may be its base model's, which knows no images.
    pub fn processor_chat_template(&self, folder: &Path) -> Result<ChatTemplate, LoadError> {
        if self.substituted || folder.join(files::TEMPLATE).exists() {
            return self.chat_template(folder);
        }
        match named_template(&read_json_or_default(&folder.join(files::PROCESSOR_TEMPLATE))?, "default") {
            Some(source) => Ok(self.template(Some(source), None)),
            None => self.chat_template(folder),
        }
    }

    /// The template in the settings themselves, for a model that has no folder of its own.
    pub fn inline_chat_template(&self) -> ChatTemplate {
        self.template(named_template(&self.fields, "default"), named_template(&self.fields, "tool_use"))
    }

    /// A template in place of the model's own, with the model's special tokens.
    pub fn substitute_chat_template(&self, source: String) -> ChatTemplate {
        self.template(Some(source), None)
    }

    fn template(&self, default: Option<String>, tool_use: Option<String>) -> ChatTemplate {
        let variables = self.named_tokens().filter_map(|(name, it)| Some((name.to_owned(), token_text(it)?.into())));
        ChatTemplate { tool_use: tool_use.map(Template::new), ..ChatTemplate::new(default, variables.collect()) }
    }
}

fn named_template(fields: &Map<String, Value>, name: &str) -> Option<String> {
    let template = match fields.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|it| it["name"] == name)?["template"],
        Value::Object(named) => named.get(name)?,
        single => Some(single).filter(|_| name == "default")?,
    };
    template.as_str().map(str::to_owned)
}
