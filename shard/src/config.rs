//! JSON files as people save them, and their fields with errors that name the file and the field.

use std::io::Read;
use std::path::Path;

use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Larger than any model's sizes, and small enough that products of two cannot overflow.
const LARGEST_SIZE: usize = 1 << 27;
const MOST_LAYERS: usize = 1024;
const LARGEST_FILE: u64 = 256 << 20;

/// Reads a JSON file, with or without a byte-order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let shown = path.display();
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)).map_err(|error| {
        LoadError::new(format!("cannot read {shown}: {error}"), "Check that the file exists and is readable.")
    })?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).map_err(|error| {
        LoadError::new(format!("{shown} is not valid: {error}"), "Mend the file there, or save the model again.")
    })
}

/// A JSON object of settings. A null field is an absent one.
#[derive(Clone, Debug)]
pub struct Config {
    file: String,
    fields: Map<String, Value>,
}

impl Config {
    pub fn new(file: impl Into<String>, mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { file: file.into(), fields }
    }

    pub fn read(path: &Path) -> Result<Self, LoadError> {
        Ok(Self::new(path.file_name().unwrap_or_default().to_string_lossy(), read_json(path)?))
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, LoadError> {
        let parse = |value: &Value| T::deserialize(value).map_err(|error| self.invalid(name, &error.to_string()));
        self.fields.get(name).map(parse).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T, LoadError> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, LoadError> {
        self.optional(name)?.ok_or_else(|| {
            LoadError::new(format!("{} has no `{name}`", self.file), "Add the field, or save the model again.")
        })
    }

    /// A field that holds an object of its own.
    pub(crate) fn section(&self, name: &str) -> Result<Option<Config>, LoadError> {
        Ok(self.optional(name)?.map(|fields| Config::new(format!("`{name}` in {}", self.file), fields)))
    }

    pub(crate) fn size(&self, name: &str, default: usize) -> Result<usize, LoadError> {
        self.count(name, default, LARGEST_SIZE)
    }

    pub(crate) fn layers(&self, name: &str, default: usize) -> Result<usize, LoadError> {
        self.count(name, default, MOST_LAYERS)
    }

    pub(crate) fn count(&self, name: &str, default: usize, most: usize) -> Result<usize, LoadError> {
        match self.or(name, default)? {
            count if (1..=most).contains(&count) => Ok(count),
            _ => Err(self.invalid(name, &format!("it must be from 1 to {most}"))),
        }
    }

    pub fn invalid(&self, name: &str, reason: &str) -> LoadError {
        LoadError::new(format!("{}: {reason}", self.quote(name)), "Correct the field, or save the model again.")
    }

    /// For a setting that would change the result, and that nothing here implements.
    pub fn unsupported(&self, name: &str, remedy: impl Into<String>) -> LoadError {
        LoadError::new(format!("{}, which Penstock does not implement", self.quote(name)), remedy)
    }

    fn quote(&self, name: &str) -> String {
        match self.fields.get(name) {
            Some(value) => format!("{} sets `{name}` to {:.200}", self.file, value.to_string()),
            None => format!("{} leaves `{name}` at its default", self.file),
        }
    }
}
