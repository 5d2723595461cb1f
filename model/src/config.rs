//! A file of settings, parsed once and read field by field.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// What errors call the config of a GGUF file.
pub(crate) const GGUF_CONFIG: &str = "the config that follows from the GGUF file";

/// The limit is larger than any model's sizes, and small enough that multiplying them cannot overflow.
const MAX_SIZE: usize = 1 << 22;
pub(crate) const MAX_LAYERS: usize = 512;

/// A wrong field reads as its default and records an error, so that one pass finds all of them. Nothing that was read
/// may be used until [`Config::finish`] has passed.
#[derive(Clone)]
pub(crate) struct Config {
    file: String,
    fields: Map<String, Value>,
    faults: Rc<RefCell<Vec<LoadError>>>,
    /// The numbers that are null, and the defaults that were taken for them.
    nulls: Rc<RefCell<BTreeMap<String, String>>>,
    /// The names that [`Config::section`] was asked for.
    sections: Rc<RefCell<BTreeSet<String>>>,
}

impl Config {
    /// `file` is what errors call it.
    pub(crate) fn new(file: impl Into<String>, fields: Map<String, Value>) -> Self {
        Self { file: file.into(), fields, faults: Rc::default(), nulls: Rc::default(), sections: Rc::default() }
    }

    /// Looks at a field without recording an error.
    pub(crate) fn peek(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    pub(crate) fn finish(&self) -> Result<(), LoadError> {
        LoadError::all(self.faults.take())
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }

    /// Sets `vocab_size`, also in the sections that describe a text model or one of its sides.
    pub(crate) fn set_vocabulary(&mut self, size: usize) {
        fn set(fields: &mut Map<String, Value>, size: usize) {
            fields.insert("vocab_size".into(), size.into());
            for section in ["text_config", "encoder", "decoder"] {
                fields.get_mut(section).and_then(Value::as_object_mut).into_iter().for_each(|it| set(it, size));
            }
        }
        set(&mut self.fields, size);
    }

    /// The same fields, with a family's own defaults for those that the file leaves out.
    pub(crate) fn with_defaults(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        for (name, value) in defaults.as_object().into_iter().flatten() {
            // For these, null is a setting of its own in transformers: none, or one for each query head.
            let keeps_null =
                name.ends_with("softcapping") || ["sliding_window", "num_key_value_heads"].contains(&&**name);
            let is_given = self.has(name) || keeps_null && self.fields.contains_key(name);
            if !is_given {
                value.as_number().into_iter().for_each(|default| self.note_if_null(name, default));
                config.set(name, value.clone());
            }
        }
        config
    }

    /// The same fields, where each first name of `aliases` overrides the second, as in transformers.
    pub(crate) fn with_aliases(&self, aliases: &[(&str, &str)]) -> Self {
        let mut config = self.clone();
        aliases
            .iter()
            .filter(|(alias, _)| self.has(alias))
            .for_each(|(alias, name)| config.set(name, self.fields[*alias].clone()));
        config
    }

    fn note_if_null(&self, name: &str, default: impl ToString) {
        if self.fields.get(name).is_some_and(Value::is_null) {
            self.nulls.borrow_mut().insert(name.into(), default.to_string());
        }
    }

    /// Describes each size that was null, and the default that was taken for it.
    pub(crate) fn nulls(&self) -> Vec<String> {
        let told = |(name, default)| format!("in {}, `{name}` is null, so the default {default} was taken", self.file);
        self.nulls.borrow().iter().map(told).collect()
    }

    /// A null field is an absent one.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|value| !value.is_null())
    }

    /// Whether the field is there and is not false or empty.
    pub(crate) fn is_on(&self, name: &str) -> bool {
        match self.fields.get(name) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(fields)) => !fields.is_empty(),
            Some(_) => true,
        }
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let value = self.fields.get(name).filter(|value| !value.is_null())?;
        T::deserialize(value).map_err(|error| self.invalid(name, &format!("{:.200}", error.to_string()))).ok()
    }

    pub(crate) fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> T {
        self.optional(name).unwrap_or(default)
    }

    /// A switch that is on by default, and that null turns off, as it does in transformers.
    pub(crate) fn unless_off(&self, name: &str) -> bool {
        self.peek(name).is_none() || self.or(name, false)
    }

    pub(crate) fn text(&self, name: &str, default: &str) -> String {
        self.or(name, default.to_owned())
    }

    pub(crate) fn require(&self, name: &str) {
        if !self.has(name) {
            self.fault(format!("{} has no `{name}`", self.file), "Add the field, or save the model again.");
        }
    }

    /// A field that holds an object of its own, unless it is empty.
    pub(crate) fn section(&self, name: &str) -> Option<Config> {
        self.sections.borrow_mut().insert(name.into());
        let fields: Map<String, Value> = self.optional(name)?;
        let (file, faults, nulls) = (format!("`{name}` in {}", self.file), self.faults.clone(), self.nulls.clone());
        (!fields.is_empty()).then(|| Self { file, fields, faults, nulls, sections: Rc::default() })
    }

    pub(crate) fn has_read_section(&self, name: &str) -> bool {
        self.sections.borrow().contains(name)
    }

    /// The sections among its fields.
    pub(crate) fn sections(&self) -> Vec<Config> {
        self.fields.iter().filter(|(_, value)| value.is_object()).filter_map(|(name, _)| self.section(name)).collect()
    }

    /// Itself and its sections, at any depth.
    pub(crate) fn with_nested(&self) -> Vec<Config> {
        [self.clone()].into_iter().chain(self.sections().iter().flat_map(Self::with_nested)).collect()
    }

    /// The file or the section, as errors name it.
    pub(crate) fn origin(&self) -> &str {
        &self.file
    }

    pub(crate) fn size(&self, name: &str, default: usize) -> usize {
        self.count(name, default, MAX_SIZE)
    }

    /// Reads a length in tokens. Its limit is higher than a size's, since no weights depend on it.
    pub(crate) fn length(&self, name: &str, default: usize) -> usize {
        self.count(name, default, 1 << 30)
    }

    pub(crate) fn layers(&self, name: &str, default: usize) -> usize {
        self.count(name, default, MAX_LAYERS)
    }

    pub(crate) fn count(&self, name: &str, default: usize, most: usize) -> usize {
        self.note_if_null(name, default);
        let count = self.or(name, default);
        if !(1..=most).contains(&count) {
            self.invalid(name, &format!("it must be from 1 to {most}"));
            return default.clamp(1, most);
        }
        count
    }

    pub(crate) fn positive(&self, name: &str) -> Option<f64> {
        let value = self.optional::<f64>(name)?;
        if value <= 0.0 {
            self.invalid(name, "it must be above 0");
        }
        (value > 0.0).then_some(value)
    }

    pub(crate) fn invalid(&self, name: &str, reason: &str) {
        self.fault(format!("{}: {reason}", self.quote(name)), "Correct the field, or save the model again.");
    }

    /// Refuses a setting that would change the result and is not implemented.
    pub(crate) fn unsupported(&self, name: &str, remedy: &str) {
        self.fault(format!("{}, which Penstock does not implement", self.quote(name)), remedy);
    }

    pub(crate) fn fault(&self, cause: String, remedy: &str) {
        self.faults.borrow_mut().push(LoadError::new(cause, remedy));
    }

    fn quote(&self, name: &str) -> String {
        match self.fields.get(name) {
            Some(value) => format!("{} sets `{name}` to {:.200}", self.file, value.to_string()),
            None => format!("{} leaves `{name}` at its default", self.file),
        }
    }
}
