//! The files that a tokenizer is saved in, and how they are read.

use std::fmt::Display;
use std::path::Path;

pub(crate) use penstock_files::{read_bytes, read_json, read_text};
use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub(crate) const VOCABULARY: &str = "vocab.json";
pub(crate) const TARGET_VOCABULARY: &str = "target_vocab.json";
pub(crate) const MERGES: &str = "merges.txt";
pub(crate) const WORD_PIECES: &str = "vocab.txt";
pub(crate) const T5_PIECES: &str = "spiece.model";
pub(crate) const LLAMA_PIECES: &str = "tokenizer.model";
pub(crate) const FAIRSEQ_PIECES: &str = "sentencepiece.bpe.model";
pub(crate) const SOURCE_PIECES: &str = "source.spm";

/// What can stand in for tokenizer.json: the files that must be there, and those that are read if they are.
const OLDER_FORMS: &[(&[&str], &[&str])] = &[
    (&[VOCABULARY, MERGES], &[]),
    (&[WORD_PIECES], &[]),
    (&[T5_PIECES], &[]),
    (&[LLAMA_PIECES], &[]),
    (&[FAIRSEQ_PIECES], &[VOCABULARY]),
    (&[SOURCE_PIECES, VOCABULARY], &[TARGET_VOCABULARY]),
];

pub(crate) const SAVE_AGAIN: &str = "Save the tokenizer beside the model, which writes tokenizer.json: \
                                     `AutoTokenizer.from_pretrained(base).save_pretrained(folder)`.";

/// Every complete older form is kept, since only the settings say which of them counts.
pub(crate) fn vocabulary_files(has: &impl Fn(&str) -> bool) -> Vec<&'static str> {
    if has(TOKENIZER) {
        return vec![TOKENIZER];
    }
    let complete = OLDER_FORMS.iter().filter(|(required, _)| required.iter().all(|file| has(file)));
    let mut files: Vec<_> = complete.flat_map(|(required, optional)| [*required, *optional].concat()).collect();
    files.retain(|file| has(file));
    files.sort_unstable();
    files.dedup();
    files
}

pub(crate) fn needed(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let template = if has(TEMPLATE) { TEMPLATE } else { PROCESSOR_TEMPLATE };
    let beside = [SETTINGS, SPECIAL_TOKENS, template, TOOL_TEMPLATE, ADDED_TOKENS].into_iter();
    vocabulary_files(&has).into_iter().chain(beside.filter(|file| has(file))).collect()
}

pub(crate) fn damaged(path: &Path, cause: impl Display) -> LoadError {
    // A parser quotes what it refuses, which may be the whole file.
    LoadError::new(format!("cannot read {}: {:.400}", path.display(), cause.to_string()), SAVE_AGAIN)
}

pub(crate) fn read_json_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T, LoadError> {
    penstock_files::read_json_if_there(path).map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    #[track_caller]
    fn check(present: &str, expected: &str) {
        assert_eq!(super::needed(|file| present.split(' ').any(|it| it == file)).join(" "), expected);
    }

    #[test]
    fn only_what_will_be_read_is_needed() {
        check("tokenizer.json spiece.model added_tokens.json README.md", "tokenizer.json added_tokens.json");
        check("spiece.model added_tokens.json vocab.json", "spiece.model added_tokens.json");
        check("vocab.json merges.txt chat_template.json", "merges.txt vocab.json chat_template.json");
        check("source.spm target.spm vocab.json target_vocab.json", "source.spm target_vocab.json vocab.json");
        check("chat_template.jinja chat_template.json merges.txt", "chat_template.jinja");
    }
}
