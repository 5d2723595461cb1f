//! Tiny tokenizers, and what transformers makes of them, as `record_tokenizers.py` wrote them down.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_protocol::Token;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

/// Each is a JSON object, or the name of one of the recording's contents.
type Files = BTreeMap<String, Value>;

#[derive(Deserialize)]
pub(crate) struct Recording {
    contents: BTreeMap<String, String>,
    pub(crate) texts: Vec<String>,
    pub(crate) tokenizers: Vec<TokenizerCase>,
    pub(crate) templates: Vec<TemplateCase>,
}

#[derive(Deserialize)]
pub(crate) struct TokenizerCase {
    pub(crate) name: String,
    pub(crate) files: Files,
    /// For each text, its tokens and what they decode to without the special ones.
    pub(crate) answers: Vec<(Vec<Token>, String)>,
}

#[derive(Deserialize)]
pub(crate) struct TemplateCase {
    pub(crate) name: String,
    pub(crate) files: Files,
    pub(crate) messages: Vec<(String, String)>,
    pub(crate) prompt: String,
}

impl Recording {
    pub(crate) fn read() -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../integration-tests/recorded/tokenizers.json");
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    pub(crate) fn save(&self, files: &Files) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, file) in files {
            let content = match file {
                Value::String(key) => BASE64_STANDARD.decode(&self.contents[key]).unwrap(),
                json => serde_json::to_vec_pretty(json).unwrap(),
            };
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        folder
    }
}

/// Loads a saved tokenizer with the `config.json` beside it, as the launcher does.
pub(crate) fn load(folder: &std::path::Path) -> Result<crate::Tokenizer, penstock_protocol::LoadError> {
    crate::Tokenizer::load(folder, &crate::files::read_json_or_default(&folder.join("config.json"))?)
}
