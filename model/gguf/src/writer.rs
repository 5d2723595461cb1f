//! Writes small GGUF files, for the tests of the crates that read them.

use std::collections::BTreeMap;

use crate::header::{ALIGNMENT, DEFAULT_ALIGNMENT, MAGIC, tag};
use crate::tensor::TensorType;
use crate::value::Value;

/// It checks nothing, so that a test can write a wrong file too.
#[derive(Clone, Default)]
pub struct Writer {
    pub values: BTreeMap<String, Value>,
    /// Each tensor's shape, outermost first, its type and its bytes.
    pub tensors: BTreeMap<String, (Vec<usize>, TensorType, Vec<u8>)>,
}

impl Writer {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.values.insert(key.into(), value.into());
        self
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize], kind: TensorType, bytes: Vec<u8>) -> &mut Self {
        self.tensors.insert(name.into(), (shape.to_vec(), kind, bytes));
        self
    }

    pub fn floats(&mut self, name: &str, shape: &[usize], values: &[f32]) -> &mut Self {
        self.tensor(name, shape, TensorType::F32, values.iter().flat_map(|it| it.to_le_bytes()).collect())
    }

    /// The file.
    pub fn bytes(&self) -> Vec<u8> {
        let alignment = match self.values.get(ALIGNMENT) {
            Some(&Value::Integer(alignment @ 1..)) => alignment as usize,
            _ => DEFAULT_ALIGNMENT,
        };
        let mut file = [&MAGIC[..], &3u32.to_le_bytes(), &size(self.tensors.len()), &size(self.values.len())].concat();
        for (key, value) in &self.values {
            file.extend([string(key.as_bytes()), tagged(value)].concat());
        }
        let mut data = Vec::new();
        for (name, (shape, kind, bytes)) in &self.tensors {
            data.resize(data.len().next_multiple_of(alignment), 0);
            file.extend(string(name.as_bytes()));
            file.extend((shape.len() as u32).to_le_bytes());
            file.extend(shape.iter().rev().flat_map(|&it| size(it)));
            file.extend((*kind as u32).to_le_bytes());
            file.extend(size(data.len()));
            data.extend(bytes);
        }
        file.resize(file.len().next_multiple_of(alignment), 0);
        [file, data].concat()
    }
}

fn size(size: usize) -> [u8; 8] {
    (size as u64).to_le_bytes()
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&size(bytes.len()), bytes].concat()
}

/// Numbers take the types that llama.cpp's converter gives them, where they fit.
fn tagged(value: &Value) -> Vec<u8> {
    let one = |tag: u32, bytes: &[u8]| [&tag.to_le_bytes(), bytes].concat();
    let array = |tag, len, bytes: Vec<u8>| one(tag::ARRAY, &one(tag, &[&size(len), &bytes[..]].concat()));
    match value {
        Value::Bool(it) => one(tag::BOOL, &[u8::from(*it)]),
        Value::Integer(it) => match u32::try_from(*it) {
            Ok(narrow) => one(tag::U32, &narrow.to_le_bytes()),
            Err(_) => one(tag::I64, &it.to_le_bytes()),
        },
        Value::Float(it) => one(tag::F32, &(*it as f32).to_le_bytes()),
        Value::String(it) => one(tag::STRING, &string(it)),
        Value::Bools(it) => array(tag::BOOL, it.len(), it.iter().map(|&it| u8::from(it)).collect()),
        Value::Bytes(it) => array(tag::U8, it.len(), it.clone()),
        Value::Integers(it) => match it.iter().map(|&it| i32::try_from(it)).collect::<Result<Vec<_>, _>>() {
            Ok(narrow) => array(tag::I32, it.len(), narrow.iter().flat_map(|it| it.to_le_bytes()).collect()),
            Err(_) => array(tag::I64, it.len(), it.iter().flat_map(|it| it.to_le_bytes()).collect()),
        },
        Value::Floats(it) => array(tag::F32, it.len(), it.iter().flat_map(|it| it.to_le_bytes()).collect()),
        Value::Strings(it) => array(tag::STRING, it.len(), it.iter().flat_map(string).collect()),
    }
}
