//! The file of API keys: YAML, with an entry under each key's name. No error quotes what might be a key.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::settings::{KeySettings, MOST_WEIGHT};

/// How the names of the keys of `--api-key` begin.
pub(super) const GIVEN_PREFIX: &str = "api-key-";
/// How a key that `penstock key` makes begins, so that a scanner of secrets can find it.
const KEY_PREFIX: &str = "sk-penstock-";
const HASH_PREFIX: &str = "sha256:";
const LONGEST_NAME: usize = 64;
const REMEDY: &str = "Mend the file as docs/keys.md shows. `penstock key NAME --api-keys-file FILE` adds a key to it.";

/// A key is long and random, so a fast hash without a salt keeps it safe.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct KeyHash([u8; 32]);

impl KeyHash {
    pub(super) fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix(HASH_PREFIX)?.chars().map(|digit| digit.to_digit(16));
        let digits = digits.collect::<Option<Vec<u32>>>().filter(|digits| digits.len() == 64)?;
        Some(Self(std::array::from_fn(|index| (16 * digits[2 * index] + digits[2 * index + 1]) as u8)))
    }

    fn text(self) -> String {
        self.0.iter().fold(HASH_PREFIX.into(), |text, byte| format!("{text}{byte:02x}"))
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) name: String,
    /// A key that is being replaced has both the old one's and the new one's.
    pub(super) hashes: Vec<KeyHash>,
    pub(super) settings: KeySettings,
}

pub(super) fn read(path: &Path) -> Result<String, LoadError> {
    // A pipe would read as empty the second time, and so take every key away.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(LoadError::new(format!("{} is not a regular file", path.display()), "Check --api-keys-file."));
    }
    let remedy = "Check --api-keys-file. `penstock key NAME --api-keys-file FILE` makes the file.";
    penstock_files::read_text(path).map_err(|error| LoadError::new(error.cause, remedy))
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Vec<Entry>, LoadError> {
    let invalid =
        |why: String| LoadError::new(format!("{} is no file of API keys: {why:.400}", path.display()), REMEDY);
    // A key may be called `no`.
    let options = serde_saphyr::options! { strict_booleans: true };
    let entries = serde_saphyr::from_str_with_options::<Option<Map<String, Value>>>(text, options);
    let entries = entries.map_err(|error| invalid(error.without_snippet().to_string()))?.unwrap_or_default();
    (1..).zip(entries).map(|(number, (name, fields))| entry(number, name, fields).map_err(invalid)).collect()
}

/// A name goes into logs and metrics as it is.
fn check_name(name: &str) -> Result<(), String> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_.@+/".contains(letter);
    if !(1..=LONGEST_NAME).contains(&name.chars().count()) || !name.chars().all(is_plain) {
        return Err(format!("must have 1 to {LONGEST_NAME} letters, digits or any of `-_.@+/`"));
    }
    match [GIVEN_PREFIX, KEY_PREFIX].into_iter().find(|start| name.starts_with(start)) {
        Some(start) => Err(format!("must not begin with `{start}`")),
        None => Ok(()),
    }
}

fn entry(number: usize, name: String, fields: Value) -> Result<Entry, String> {
    check_name(&name).map_err(|rule| format!("the name of entry {number} {rule}"))?;
    let Value::Object(mut fields) = fields else {
        return Err(format!("entry {number} must be a name, with `hash: {HASH_PREFIX}…` indented under it"));
    };
    let hashes = match fields.remove("hash") {
        Some(Value::Array(list)) if !list.is_empty() => list,
        one => vec![one.unwrap_or_default()],
    };
    let settings: KeySettings = serde_path_to_error::deserialize(Value::Object(fields))
        .map_err(|error| format!("`{}` of `{name}`: {}", error.path(), error.inner()))?;
    let hashes: Option<Vec<KeyHash>> = hashes.iter().map(|hash| hash.as_str().and_then(KeyHash::parse)).collect();
    let hashes = hashes.ok_or_else(|| {
        format!(
            "`{name}` needs a `hash`: `{HASH_PREFIX}` and the 64 hex digits of its key's SHA-256, or a list of those"
        )
    })?;
    // A script whose variable was unset hashes nothing, or a line break.
    if hashes.iter().any(|&hash| hash == KeyHash::of(b"") || hash == KeyHash::of(b"\n")) {
        return Err(format!("the `hash` of `{name}` is that of an empty key"));
    }
    check_settings(&name, &settings)?;
    Ok(Entry { name, hashes, settings })
}

fn check_settings(name: &str, settings: &KeySettings) -> Result<(), String> {
    if settings.weight.is_some_and(|weight| weight.get() > MOST_WEIGHT) {
        return Err(format!("the `weight` of `{name}` must be from 1 to {MOST_WEIGHT}"));
    }
    let is_pattern = |model: &String| !model.is_empty() && !model.strip_suffix('*').unwrap_or(model).contains('*');
    if !settings.models.iter().flatten().all(is_pattern) {
        return Err(format!("each of the `models` of `{name}` must be a name, which may have a `*` only at its end"));
    }
    settings.cache.as_deref().map_or(Ok(()), check_name).map_err(|rule| format!("the `cache` of `{name}` {rule}"))
}

/// Makes a key, adds its entry to the end of the file, and returns the key. The file is made if it is not there, and is
/// left as it was on any error.
pub fn add_key(path: &Path, name: &str, settings: &KeySettings) -> Result<String, LoadError> {
    check_name(name).map_err(|rule| LoadError::new(format!("a key's name {rule}"), "Choose another."))?;
    check_settings(name, settings).map_err(|cause| LoadError::new(cause, "Nothing was written. Check the flags."))?;
    let key = format!("{KEY_PREFIX}{}", URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
    let entry = yaml(name, KeyHash::of(key.as_bytes()), settings);

    let failed = |error| LoadError::new(format!("cannot add to {}: {error}", path.display()), "Check --api-keys-file.");
    let mut file = File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
    file.lock().map_err(failed)?;
    let before = read(path)?;
    if parse(path, &before)?.iter().any(|entry| entry.name == name) {
        let cause = format!("{} already has a key called `{name}`", path.display());
        return Err(LoadError::new(cause, "Choose another name, or remove that entry first."));
    }
    let added = if before.is_empty() || before.ends_with('\n') { entry } else { format!("\n{entry}") };
    let mut whole = String::new();
    let is_utf8 = file.read_to_string(&mut whole).is_ok();
    if !is_utf8 || !parse(path, &(before + &added)).is_ok_and(|all| all.last().is_some_and(|last| last.name == name)) {
        let cause = format!("an entry cannot be added to the end of {}", path.display());
        return Err(LoadError::new(cause, "Save it in UTF-8, as YAML with each name at the start of a line."));
    }
    file.write_all(added.as_bytes()).and_then(|()| file.sync_all()).map_err(|error| {
        _ = file.set_len(whole.len() as u64);
        failed(error)
    })?;
    Ok(key)
}

/// The values are written as JSON, which is YAML too.
fn yaml(name: &str, hash: KeyHash, settings: &KeySettings) -> String {
    let mut text = format!("{}:\n  hash: {}\n", Value::from(name), hash.text());
    let fields = serde_json::json!(settings);
    for (field, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        _ = writeln!(text, "  {field}: {value}");
    }
    text
}
