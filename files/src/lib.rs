//! A model's small files as people, editors and Python really save them, with errors that name the file.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use encoding_rs::UTF_8;
use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;

const LARGEST_TEXT: u64 = 256 << 20;

fn unreadable(path: &Path, why: impl Display) -> LoadError {
    // A parser quotes what it refuses, which may be the whole file.
    let cause = format!("cannot read {}: {:.400}", path.display(), why.to_string());
    LoadError::new(cause, "Mend or replace that file, or save the model again.")
}

/// The error for a file that starts with `start`, if it only stands for one that Git LFS did not fetch.
pub fn lfs_pointer(path: &Path, start: &[u8]) -> Option<LoadError> {
    start.starts_with(b"version https://git-lfs").then(|| {
        let cause = format!("{} is a Git LFS pointer, not the file itself", path.display());
        LoadError::new(cause, "Install Git LFS, and run `git lfs pull` in the model's folder.")
    })
}

/// The error for a link whose file is not there, as in a snapshot that was copied out of a hub cache.
pub fn dangling_link(path: &Path) -> Option<LoadError> {
    (path.is_symlink() && !path.exists()).then(|| {
        let cause = format!("{} is a link to a file that is not there", path.display());
        LoadError::new(cause, "Copy the model with its links followed (`cp -L`), or mount the whole hub cache.")
    })
}

pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, LoadError> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|error| dangling_link(path).unwrap_or_else(|| unreadable(path, error)))? as u64 > limit {
        return Err(unreadable(path, format_args!("it is larger than {} MiB", limit >> 20)));
    }
    lfs_pointer(path, &bytes).map_or(Ok(bytes), Err)
}

/// UTF-8, with or without a byte-order mark, or the UTF-16 that PowerShell writes.
pub fn read_text(path: &Path) -> Result<String, LoadError> {
    match UTF_8.decode(&read_bytes(path, LARGEST_TEXT)?) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(unreadable(path, format_args!("it is not valid {}", encoding.name()))),
    }
}

/// Python's `NaN` and `Infinity` read as strings, so they trouble only a field that is used.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let text = read_text(path)?;
    let parsed = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&quote_python_numbers(&text)));
    parsed.map_err(|error| unreadable(path, error))
}

pub fn read_json_if_there<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, LoadError> {
    path.exists().then(|| read_json(path)).transpose()
}

fn quote_python_numbers(text: &str) -> String {
    replace_python_numbers(text, |word| format!("\"{word}\""))
}

/// Replaces each `NaN` and `Infinity` outside the strings of some JSON. Python writes them, though JSON has neither.
pub fn replace_python_numbers(mut text: &str, replacement: impl Fn(&str) -> String) -> String {
    let (mut json, mut in_string, mut escaped) = (String::new(), false, false);
    while let Some(next) = text.chars().next() {
        let number = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && text.starts_with(word));
        match number {
            Some(word) => json.push_str(&replacement(word)),
            None => json.push(next),
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        text = &text[number.map_or(next.len_utf8(), str::len)..];
    }
    json
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_numbers_are_quoted_outside_strings_only() {
        let quoted = quote_python_numbers(r#"{"a\"NaN\\": [NaN, -Infinity, -1], "é": "Infinity"}"#);
        assert_eq!(quoted, r#"{"a\"NaN\\": ["NaN", "-Infinity", -1], "é": "Infinity"}"#);
    }
}
