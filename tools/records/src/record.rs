//! One record of the input, whatever its format.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

/// A value stays the JSON that it was written as, so that no number is rounded on its way to the output.
pub type Field = (String, Box<RawValue>);

pub struct Record {
    /// The line that it begins on, counted from 1.
    pub line: u64,
    pub fields: Vec<Field>,
    /// Why it could not be read, or may have been misread.
    pub error: Option<String>,
}

impl Record {
    pub fn new(line: u64, fields: Vec<Field>) -> Self {
        Self { line, fields, error: None }
    }

    pub fn malformed(line: u64, error: impl ToString) -> Self {
        Self { line, fields: Vec::new(), error: Some(error.to_string()) }
    }

    /// The field named `key`, or else one whose name differs only in case. The last of several wins.
    pub fn get(&self, key: &str) -> Option<&RawValue> {
        let mut fields = self.fields.iter().rev();
        let exact = fields.clone().find(|(name, _)| name == key);
        exact.or_else(|| fields.find(|(name, _)| same_name(name, key))).map(|(_, value)| &**value)
    }

    /// Whether [`Record::get`] would have to choose among fields with different values.
    pub fn has_duplicates(&self, key: &str) -> bool {
        let has_exact = self.fields.iter().any(|(name, _)| name == key);
        let mut named =
            self.fields.iter().filter(|(name, _)| if has_exact { name == key } else { same_name(name, key) });
        named.next().is_some_and(|(_, first)| named.any(|(_, value)| value.get() != first.get()))
    }

    pub fn bytes(&self) -> usize {
        self.fields.iter().map(|(name, value)| size_of::<Field>() + name.len() + value.get().len()).sum()
    }
}

pub fn field(name: &str, value: &(impl Serialize + ?Sized)) -> Field {
    (name.to_owned(), to_raw_value(value).expect("it is plain data with string keys"))
}

/// Compares names, ignoring case and surrounding spaces.
pub fn same_name(name: &str, key: &str) -> bool {
    name.trim().chars().flat_map(char::to_lowercase).eq(key.trim().chars().flat_map(char::to_lowercase))
}

/// The first few of `names` in backticks, for an error message.
pub fn quoted_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_SHOWN: usize = 30;
    let quoted = |name: &str| format!("`{}`", format!("{name:.60}").escape_debug());
    let mut names = names.into_iter();
    let mut shown: Vec<_> = names.by_ref().take(MAX_SHOWN).map(|name| quoted(name.as_ref())).collect();
    shown.extend(names.next().map(|_| "…".into()));
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}
