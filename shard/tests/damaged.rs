//! Any damage to a config, an index or a weight file gives an error or a model that runs: never a panic.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_model::Model;
use penstock_protocol::{Folders, WorkerSize};
use penstock_shard::Worker;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

fn recordings() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../integration-tests/recorded")
}

/// Writes a recorded model's config, and zeros for its weights. Returns the config.
fn save(recording: &Value, folder: &Path) -> Value {
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(recording["shapes"].clone()).unwrap();
    let zeros = shapes.into_iter().map(|(name, shape)| (name, Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap()));
    candle_core::safetensors::save(&zeros.collect(), folder.join("model.safetensors")).unwrap();
    std::fs::write(folder.join("config.json"), recording["config"].to_string()).unwrap();
    recording["config"].clone()
}

fn read(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Whether the model loaded and ran a step.
fn runs(folder: &Path) -> bool {
    let folders = Folders::one(folder);
    let Some(model) = Model::open(&folders, None).ok().filter(|model| model.weight_bytes() < 1 << 24) else {
        return false;
    };
    let size = WorkerSize { blocks: 8, slots: 0, step_tokens: 1, source_tokens: 1 };
    Worker::new(Cpu::new(Isa::best(), 1).unwrap(), &model, None, size, None).is_ok()
}

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() }
}

/// The pointer to each value in `value`.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let inner =
        value.as_object().into_iter().flatten().flat_map(|(name, value)| pointers(value, format!("{at}/{name}")));
    inner.chain((!at.is_empty()).then(|| at.clone())).collect()
}

#[test]
fn any_value_in_any_field_of_any_family() {
    let odd = json!([null, 0, 1, 2, 7, -1, 0.5, 1e30, 4_000_000, u64::MAX, true, false, "", "yarn", [], [0], {}, {"type": "dynamic"}]);
    let mut files: Vec<PathBuf> = std::fs::read_dir(recordings()).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let models = files.into_iter().filter(|file| file.extension().is_some_and(|it| it == "json")).map(read);
    let mut families = 0;
    for recording in models.filter(|recording| recording.get("config").is_some()) {
        let folder = tempfile::tempdir().unwrap();
        let config = save(&recording, folder.path());
        assert!(runs(folder.path()), "{config}");
        let change = (select(pointers(&config, String::new())), select(odd.as_array().unwrap().clone()));
        proptest!(cases(60), |(changes in prop::collection::vec(change, 1..3))| {
            let mut config = config.clone();
            for (pointer, value) in changes {
                config.pointer_mut(&pointer).into_iter().for_each(|field| *field = value.clone());
            }
            std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
            runs(folder.path());
        });
        families += 1;
    }
    assert!(families >= 20);
}

#[test]
fn any_bytes_in_a_header_an_index_or_a_pickle() {
    let folder = tempfile::tempdir().unwrap();
    save(&read(recordings().join("t5.json")), folder.path());
    let weights = std::fs::read(folder.path().join("model.safetensors")).unwrap();
    std::fs::rename(folder.path().join("model.safetensors"), folder.path().join("part")).unwrap();
    let pickle = |format: &str| std::fs::read(recordings().join(format!("t5-{format}.bin"))).unwrap();
    for (name, clean) in [
        ("model.safetensors", weights),
        ("model.safetensors.index.json", json!({"weight_map": {"shared.weight": "part"}}).to_string().into()),
        ("pytorch_model.bin", pickle("zip")),
        ("pytorch_model.bin", pickle("old")),
    ] {
        let path = folder.path().join(name);
        std::fs::write(&path, &clean).unwrap();
        assert!(runs(folder.path()), "{name}");
        proptest!(cases(400), |(edits in prop::collection::vec(any::<(Index, u8, bool)>(), 1..4), cut in prop::option::weighted(0.1, any::<Index>()))| {
            let mut bytes = clean.clone();
            // The structure is at the start, and in a zip at the end too.
            for (at, byte, from_end) in edits {
                let at = at.index(clean.len().min(8000));
                bytes[if from_end { clean.len() - 1 - at } else { at }] = byte;
            }
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(clean.len())));
            std::fs::write(&path, bytes).unwrap();
            runs(folder.path());
        });
        std::fs::remove_file(path).unwrap();
    }
}
