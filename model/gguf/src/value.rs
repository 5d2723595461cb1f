//! One value of the metadata.

use std::fmt;

/// Numbers of every width are widened. A float32 becomes the float64 that prints as it does, so 1e-5 stays 1e-5.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    Integer(i64),
    Float(f64),
    String(Vec<u8>),
    Bools(Vec<bool>),
    Bytes(Vec<u8>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Strings),
}

/// An array of strings in one allocation. They are bytes, since the tokens of some old files are not UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Strings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        (index < self.len()).then(|| self.at(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.at(index))
    }

    fn at(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    /// Adds a string of `len` zeros, for the caller to fill.
    pub(crate) fn push_zeros(&mut self, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        self.ends.push(start + len);
        &mut self.bytes[start..]
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Strings {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut strings = Self::default();
        items.into_iter().for_each(|item| strings.push_zeros(item.as_ref().len()).copy_from_slice(item.as_ref()));
        strings
    }
}

impl Value {
    pub(crate) fn of_f32(float: f32) -> Self {
        Self::Float(float.to_string().parse().unwrap_or(f64::NAN))
    }
}

/// Short enough for an error.
impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(out, "{value}"),
            Self::Integer(value) => write!(out, "{value}"),
            Self::Float(value) => write!(out, "{value:?}"),
            Self::String(bytes) => write!(out, "{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(200)])),
            Self::Bools(items) => write!(out, "an array of {} booleans", items.len()),
            Self::Bytes(items) => write!(out, "an array of {} bytes", items.len()),
            Self::Integers(items) => write!(out, "an array of {} integers", items.len()),
            Self::Floats(items) => write!(out, "an array of {} floats", items.len()),
            Self::Strings(items) => write!(out, "an array of {} strings", items.len()),
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $make:expr,)*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                $make(value)
            }
        }
    )*};
}

conversions! {
    bool => Self::Bool,
    i32 => |value: i32| Self::Integer(value.into()),
    u32 => |value: u32| Self::Integer(value.into()),
    usize => |value: usize| Self::Integer(value as i64),
    f32 => Self::of_f32,
    f64 => Self::Float,
    &str => |value: &str| Self::String(value.into()),
    Vec<bool> => Self::Bools,
    Vec<u8> => Self::Bytes,
    Vec<i64> => Self::Integers,
    Vec<f32> => Self::Floats,
    Strings => Self::Strings,
}
