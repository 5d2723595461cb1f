//! A tiny model's GGUF file as llama.cpp's converter wrote it for `record_gguf.py`, with made-up weights.

use std::path::PathBuf;

use penstock_gguf::{Strings, TensorType, Value as Key, Writer};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Launch, list, recorded, weights};

/// 2⁻⁸ as a float16.
const SCALE: [u8; 2] = [0x00, 0x1c];

pub struct TinyGguf {
    pub writer: Writer,
    pub cases: Vec<Value>,
    folder: TempDir,
}

impl TinyGguf {
    /// The matrices whose names `is_quantized` picks are Q8_0 if their rows are whole blocks, with the same values.
    pub fn new(name: &str, is_quantized: impl Fn(&str) -> bool) -> Self {
        let recording = recorded(&format!("gguf/{name}"));
        let writer = with_recorded(with_words(), &recording, is_quantized);
        Self::of(writer, list(&recording["cases"]).to_vec())
    }

    pub fn of(writer: Writer, cases: Vec<Value>) -> Self {
        Self { writer, cases, folder: tempfile::tempdir().unwrap() }
    }

    pub fn save(&self) -> PathBuf {
        let file = self.folder.path().join("tiny.gguf");
        std::fs::write(&file, self.writer.bytes()).unwrap();
        file
    }

    pub fn launch(&self) -> Launch {
        Launch::new(self.save())
    }
}

/// Adds the metadata and the tensors of a `recording`, as [`TinyGguf::new`] says.
pub fn with_recorded(mut writer: Writer, recording: &Value, is_quantized: impl Fn(&str) -> bool) -> Writer {
    let entries = |field: &str| recording[field].as_object().unwrap();
    entries("metadata").iter().for_each(|(name, value)| _ = writer.set(name, key(value)));
    for (name, factors) in entries("factors") {
        let factors: Vec<f32> = serde_json::from_value(factors.clone()).unwrap();
        writer.floats(name, &[factors.len()], &factors);
    }
    for (name, shape) in entries("shapes") {
        let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
        let values = weights(name, &shape);
        let steps = values.iter().map(|value| (value * 256.0).floor());
        if name.ends_with("ssm_a") {
            writer.floats(name, &shape, &Vec::from_iter(values.iter().map(|value| -value.exp())));
        } else if matches!(shape[..], [_, .., columns] if columns % 32 == 0) && is_quantized(name) {
            let codes = Vec::from_iter(steps.map(|step| step as i8 as u8));
            let blocks = codes.chunks(32).flat_map(|codes| [&SCALE, codes].concat());
            writer.tensor(name, &shape, TensorType::Q8_0, blocks.collect());
        } else {
            writer.floats(name, &shape, &Vec::from_iter(steps.map(|step| step / 256.0)));
        }
    }
    writer
}

/// A file with a tokenizer whose words are `t0`, `t1` and so on, and that adds nothing to a text.
pub fn with_words() -> Writer {
    let (mut writer, words) = (Writer::default(), 0..37);
    let types = words.clone().map(|id| if id == 0 { 2 } else { 1 });
    writer
        .set("tokenizer.ggml.model", "t5")
        .set("tokenizer.ggml.tokens", Strings::from_iter(words.clone().map(|id| format!("▁t{id}"))))
        .set("tokenizer.ggml.scores", vec![-1.0_f32; words.len()])
        .set("tokenizer.ggml.token_type", types.collect::<Vec<i64>>())
        .set("tokenizer.ggml.unknown_token_id", 0)
        .set("tokenizer.ggml.eos_token_id", 2)
        .set("tokenizer.ggml.add_space_prefix", true)
        .set("tokenizer.ggml.add_bos_token", false)
        .set("tokenizer.ggml.add_eos_token", false);
    writer
}

fn key(value: &Value) -> Key {
    match value {
        Value::Bool(flag) => Key::Bool(*flag),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => match items[0] {
            Value::Bool(_) => Key::Bools(items.iter().filter_map(Value::as_bool).collect()),
            Value::String(_) => Key::Strings(items.iter().filter_map(Value::as_str).collect()),
            _ if items[0].is_f64() => Key::Floats(items.iter().filter_map(Value::as_f64).map(|it| it as f32).collect()),
            _ => Key::Integers(items.iter().filter_map(Value::as_i64).collect()),
        },
        number => number.as_i64().map_or_else(|| Key::Float(number.as_f64().unwrap()), Key::Integer),
    }
}
