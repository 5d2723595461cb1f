//! A model's or an adapter's files, which a test changes before it opens them.

use std::collections::BTreeMap;
use std::path::Path;

use penstock_model::spec::{Part, VectorSlot, View};
use penstock_model::{ADAPTER_CONFIG, CONFIG, Model, random_matrix};
use penstock_ops::Dtype;
use penstock_protocol::{Folders, LoadError};
use safetensors::Dtype::{F32, I32};
use safetensors::tensor::TensorView;
use serde_json::Value;

/// The values of each of a model's tensors, in the order in which they are stored.
pub type Weights = BTreeMap<String, Vec<f32>>;

#[derive(Clone, Default)]
pub struct Files {
    pub config: Value,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub values: Weights,
    /// The tensor that is saved as integers.
    pub integers: &'static str,
}

const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../integration-tests/recorded");

fn recording(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{RECORDED}/{name}.json")).unwrap()).unwrap()
}

/// The name of every tiny model that needs no other files than its config and its weights.
pub fn recorded_models() -> impl Iterator<Item = String> {
    let files = std::fs::read_dir(RECORDED).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    files.filter_map(|file| file.strip_suffix(".json").map(String::from)).filter(|name| {
        let recording = recording(name);
        let has = |field: &str| recording.get(field).is_some();
        has("shapes") && !has("base") && recording["files"].get("modules.json").is_none()
    })
}

impl Files {
    pub fn recorded(name: &str) -> Self {
        let recording = recording(name);
        let config = recording["files"].get(CONFIG).unwrap_or(&recording["config"]).clone();
        let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(recording["shapes"].clone()).unwrap();
        shapes.iter().fold(Self { config, ..Self::default() }, |files, (name, shape)| files.with(name, shape))
    }

    pub fn set(mut self, fields: Value) -> Self {
        fields.as_object().unwrap().iter().for_each(|(field, value)| self.config[field] = value.clone());
        self
    }

    /// Adds a tensor, whose values follow from its name and from the config so far.
    pub fn with(mut self, name: &str, shape: &[usize]) -> Self {
        let (seed, count) = (format!("{name} {}", self.config["peft_type"]), shape.iter().product());
        let values = if count == 0 { Vec::new() } else { random_matrix(&seed, count, 1, Dtype::F32).into_f32() };
        self.values.insert(name.into(), values);
        self.shapes.insert(name.into(), shape.into());
        self
    }

    pub fn with_copy(mut self, name: &str, of: &str) -> Self {
        self.values.insert(name.into(), self.values[of].clone());
        self.shapes.insert(name.into(), self.shapes[of].clone());
        self
    }

    /// Leaves out the tensors whose names contain `part`.
    pub fn without(mut self, part: &str) -> Self {
        self.shapes.retain(|name, _| !name.contains(part));
        self
    }

    pub fn renamed(self, new: impl Fn(&str) -> String) -> Self {
        let shapes = self.shapes.into_iter().map(|(name, shape)| (new(&name), shape)).collect();
        Self { shapes, values: self.values.into_iter().map(|(name, values)| (new(&name), values)).collect(), ..self }
    }

    pub fn open(&self, adapter: Option<&Files>) -> Result<Model, LoadError> {
        let folder = tempfile::tempdir().unwrap();
        self.save(folder.path(), CONFIG, "model.safetensors");
        let adapter = adapter.map(|adapter| {
            let folder = folder.path().join("adapter");
            let named = adapter.clone().renamed(|name| format!("base_model.model.{name}"));
            named.save(&folder, ADAPTER_CONFIG, "adapter_model.safetensors");
            folder
        });
        Model::open(&Folders { adapter, ..Folders::one(folder.path()) }, None)
    }

    pub fn save(&self, folder: &Path, config: &str, weights: &str) {
        let tensors = self.shapes.iter().map(|(name, shape)| {
            let dtype = if name == self.integers { I32 } else { F32 };
            (name, TensorView::new(dtype, shape.clone(), bytemuck::cast_slice(&self.values[name])).unwrap())
        });
        std::fs::create_dir_all(folder).unwrap();
        std::fs::write(folder.join(config), self.config.to_string()).unwrap();
        std::fs::write(folder.join(weights), safetensors::serialize(tensors, None).unwrap()).unwrap();
    }
}

fn read(model: &Model, part: Part) -> Vec<f32> {
    model.read_vector(&VectorSlot(vec![part])).unwrap()
}

pub fn weights(model: &Model) -> Weights {
    let whole = |part: &Part| (part.name.clone(), read(model, Part { views: Vec::new(), ..part.clone() }));
    model.spec.network.slots().parts().map(whole).collect()
}

/// Also asserts that a shard reads the same values in its slice of a matrix, and that tied tables share a matrix exactly
/// if they have the same values.
#[track_caller]
pub fn assert_has(model: &Model, expected: &Weights) {
    let found = weights(model);
    assert!(found.keys().eq(expected.keys()));
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        let is_near = |(found, expected): (&f32, &f32)| (found - expected).abs() < 1e-4;
        assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_near), "{name}");
    }
    let slots = model.spec.network.slots();
    for part in slots.parts().filter(|part| part.shape.len() == 2) {
        let slice = read(model, Part { views: vec![View::Columns(1..part.shape[1])], ..part.clone() });
        assert!(slice.iter().eq(found[&part.name].chunks(part.shape[1]).flat_map(|row| &row[1..])), "{}", part.name);
    }
    let tied = Vec::from_iter(slots.matrices.iter().filter_map(|it| Some((&it.parts[0].name, model.shared_as(it)?))));
    for (first, second) in tied.iter().flat_map(|first| tied.iter().map(move |second| (first, second))) {
        assert_eq!(first.1 == second.1, expected[first.0] == expected[second.0], "{first:?} and {second:?}");
    }
}

/// The cause and the remedy.
#[track_caller]
pub fn refusal(opened: Result<Model, LoadError>) -> String {
    let error = opened.err().expect("it is refused");
    format!("{}\n{}", error.cause, error.remedy)
}
