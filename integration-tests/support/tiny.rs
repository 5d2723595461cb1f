//! A tiny checkpoint as transformers saved it for `record.py`, with a tokenizer whose words are `t0`, `t1` and so on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{Launch, Server, list, recorded, recording_path, with};

/// Each tensor's shape and values.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub struct Tiny {
    pub recording: Value,
    pub tensors: Tensors,
    folder: TempDir,
}

impl Tiny {
    pub fn new(name: &str) -> Self {
        let tiny = Self::empty(name);
        if tiny.recording["files"].is_object() {
            return tiny.with_recorded_files();
        }
        let config = &tiny.recording["config"];
        let words = 0..config.get("text_config").unwrap_or(config)["vocab_size"].as_u64().unwrap();
        let vocab: Map<_, _> = words.map(|id| (format!("t{id}"), id.into())).collect();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "t0"});
        tiny.write("tokenizer.json", json!({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}).to_string());
        tiny.write("config.json", tiny.recording["config"].to_string());
        tiny.write("generation_config.json", tiny.recording["generation_config"].to_string());
        tiny.save("model.safetensors", &tiny.tensors);
        tiny
    }

    /// As [`Tiny::new`], for one that `record_encoders.py` recorded. Its tokenizer puts `t2` before a text and `t3` after.
    pub fn encoder(name: &str) -> Self {
        Self::empty(name).with_recorded_files()
    }

    fn with_recorded_files(self) -> Self {
        let listed = |field: &str| self.recording[field].as_object().unwrap();
        listed("files").iter().for_each(|(file, content)| self.write(file, content.to_string()));
        listed("modules").iter().for_each(|(file, shapes)| self.save(file, &tensors(shapes)));
        self.save("model.safetensors", &self.tensors);
        self
    }

    /// An adapter, without a tokenizer, and the base that it names.
    pub fn adapter(name: &str) -> (Self, Self) {
        let adapter = Self::empty(name);
        let base = Self::new(adapter.recording["base"].as_str().unwrap());
        let config = with(&adapter.recording["adapter_config"], json!({"base_model_name_or_path": base.folder()}));
        adapter.write("adapter_config.json", config.to_string());
        adapter.save("adapter_model.safetensors", &adapter.tensors);
        (adapter, base)
    }

    fn empty(name: &str) -> Self {
        let recording = recorded(name);
        Self { tensors: tensors(&recording["shapes"]), recording, folder: tempfile::tempdir().unwrap() }
    }

    /// Replaces `model.safetensors` with `part-0.safetensors`, `part-1.safetensors` and their index.
    pub fn split(&self) {
        let file_of = |name: &str| format!("part-{}.safetensors", name.len() % 2);
        for file in ["part-0.safetensors", "part-1.safetensors"] {
            self.save(file, &self.tensors.clone().into_iter().filter(|(name, _)| file_of(name) == file).collect());
        }
        let map: Map<_, _> = self.tensors.keys().map(|name| (name.clone(), file_of(name).into())).collect();
        self.set("model.safetensors.index.json", json!({"weight_map": map}));
        self.remove("model.safetensors");
    }

    /// Replaces the tiny T5's `model.safetensors` with what torch saved in the `format` "zip" or "old".
    pub fn pickle(&self, format: &str) {
        std::fs::copy(recording_path(&format!("t5-{format}.bin")), self.path("pytorch_model.bin")).unwrap();
        self.remove("model.safetensors");
    }

    /// Asserts that `server` gives the first few recorded answers.
    pub fn assert_served_by(&self, server: &Server) {
        crate::parity::check(server, &list(&self.recording["cases"])[..4], 2e-3);
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder().join(file)
    }

    pub fn launch(&self) -> Launch {
        Launch::new(self.folder())
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), content).unwrap();
    }

    pub fn remove(&self, file: &str) {
        std::fs::remove_file(self.path(file)).unwrap();
    }

    /// Sets `fields` in a JSON file.
    pub fn set(&self, file: &str, fields: Value) {
        let old = std::fs::read(self.path(file)).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        self.write(file, with(&old, fields).to_string());
    }

    pub fn save(&self, file: &str, tensors: &Tensors) {
        let view = |(name, (shape, values)): (&String, &(Vec<usize>, Vec<f32>))| {
            (name.clone(), shape.clone(), bytemuck::cast_slice::<f32, u8>(values).to_vec())
        };
        let parts: Vec<_> = tensors.iter().map(view).collect();
        let views =
            parts.iter().map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    /// Saves each tensor under all the names that `names` gives for its own.
    pub fn rename(&self, names: impl Fn(&str) -> Vec<String>) {
        let renamed = self.tensors.iter().flat_map(|(name, it)| names(name).into_iter().map(|name| (name, it.clone())));
        self.save("model.safetensors", &renamed.collect());
    }
}

pub fn tensors(shapes: &Value) -> Tensors {
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(shapes.clone()).unwrap();
    shapes.into_iter().map(|(name, shape)| (name.clone(), (shape.clone(), weights(&name, &shape)))).collect()
}

/// The same as `weights` in `record.py`.
pub fn weights(name: &str, shape: &[usize]) -> Vec<f32> {
    let middle = if shape.len() == 1 && name.ends_with("weight") { 1.0 } else { 0.0 };
    let spread = if name.ends_with("bias") { 0.125 } else { 1.0 };
    let seed = u64::from(crc32fast::hash(name.as_bytes()));
    let value = |index: u64| {
        let state = index.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(seed);
        let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((state >> 48) as f32 / 65536.0 - 0.5) * spread + middle
    };
    (1..=shape.iter().product::<usize>() as u64).map(value).collect()
}
