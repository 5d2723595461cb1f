//! JSON files as people and Python really save them.

use std::io::Read;
use std::path::Path;

use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;

const LARGEST_FILE: u64 = 256 << 20;

/// Reads a JSON file in UTF-8 or UTF-16, with or without a byte-order mark. Python's `NaN` and `Infinity` read as
/// strings, so they trouble only a field that is used.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let shown = path.display();
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)).map_err(|error| {
        LoadError::new(format!("cannot read {shown}: {error}"), "Check that the file exists and is readable.")
    })?;
    if let Some(error) = lfs_pointer(path, &bytes) {
        return Err(error);
    }
    serde_json::from_str(&quote_python_numbers(&decode(&bytes))).map_err(|error| {
        let cause = format!("{shown} is not valid: {:.300}", error.to_string());
        LoadError::new(cause, "Mend the file there, or save the model again.")
    })
}

/// The error for a file that starts with `start`, if it only stands for one that Git LFS did not fetch.
pub(crate) fn lfs_pointer(path: &Path, start: &[u8]) -> Option<LoadError> {
    start.starts_with(b"version https://git-lfs").then(|| {
        let cause = format!("{} is a Git LFS pointer, not the file itself", path.display());
        LoadError::new(cause, "Install Git LFS, and run `git lfs pull` in the model's folder.")
    })
}

fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

fn quote_python_numbers(mut text: &str) -> String {
    let (mut json, mut in_string, mut escaped) = (String::new(), false, false);
    while let Some(next) = text.chars().next() {
        let number = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && text.starts_with(word));
        match number {
            Some(word) => json.extend(["\"", word, "\""]),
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
