//! A file's keys and values, read by type.

use std::collections::BTreeMap;

use penstock_protocol::LoadError;

use crate::value::{Strings, Value};

#[derive(Debug)]
pub struct Metadata {
    /// The file, as errors call it.
    pub file: String,
    pub values: BTreeMap<String, Value>,
}

impl Metadata {
    /// A key that holds another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, LoadError> {
        let typed = |value| T::from_value(value).ok_or_else(|| self.invalid(key, &format!("it must be {}", T::NAME)));
        self.values.get(key).map(typed).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, LoadError> {
        self.get(key)?.ok_or_else(|| LoadError::new(self.quote(key), CONVERT_AGAIN))
    }

    pub fn invalid(&self, key: &str, reason: &str) -> LoadError {
        LoadError::new(format!("{}: {reason}", self.quote(key)), CONVERT_AGAIN)
    }

    /// Says what the file sets `key` to, as the start of an error.
    pub fn quote(&self, key: &str) -> String {
        match self.values.get(key) {
            Some(value) => format!("{} sets `{key:.200}` to {value}", self.file),
            None => format!("{} has no `{key}` in its metadata", self.file),
        }
    }
}

const CONVERT_AGAIN: &str = "Convert the model again with llama.cpp's convert_hf_to_gguf.py, or serve the original.";

pub trait FromValue<'a>: Sized {
    /// The type, as an error calls it.
    const NAME: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! readers {
    ($($to:ty, $name:literal { $($pattern:pat => $typed:expr),* })*) => {$(
        impl<'a> FromValue<'a> for $to {
            const NAME: &'static str = $name;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $typed,)*
                    _ => None,
                }
            }
        }
    )*};
}

readers! {
    bool, "true or false" { Value::Bool(it) => Some(*it) }
    i64, "an integer" { Value::Integer(it) => Some(*it) }
    u32, "an integer from 0 to 4294967295" { Value::Integer(it) => (*it).try_into().ok() }
    usize, "an integer of at least 0" { Value::Integer(it) => (*it).try_into().ok() }
    f64, "a number" { Value::Float(it) => Some(*it), Value::Integer(it) => Some(*it as f64) }
    &'a str, "a string of UTF-8" { Value::String(it) => str::from_utf8(it).ok() }
    &'a [bool], "an array of booleans" { Value::Bools(it) => Some(&it[..]) }
    &'a [u8], "an array of bytes" { Value::Bytes(it) => Some(&it[..]) }
    &'a [i64], "an array of integers" { Value::Integers(it) => Some(&it[..]) }
    &'a [f32], "an array of floats" { Value::Floats(it) => Some(&it[..]) }
    &'a Strings, "an array of strings" { Value::Strings(it) => Some(it) }
}
