//! Runs the commands of `docs/recipes.md`, with tiny models in the place of the reader's.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tokio::net::TcpSocket;

use super::copy;
use crate::support::{Tiny, assert_mentions, list};

const RECIPES: &str = include_str!("../../docs/recipes.md");
const PRELUDE: &str = "set -euo pipefail; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT";

/// Runs the `sh` blocks under `heading` in a folder that has `tiny` as `my-model`. Returns the JSON that they print.
#[track_caller]
fn follow(heading: &str, tiny: &Tiny) -> Vec<Value> {
    let section = RECIPES.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    // A socket that is bound and does not listen keeps the port from other tests, and not from the server.
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).and_then(|()| socket.bind(([127, 0, 0, 1], 0).into())).unwrap();
    let port = socket.local_addr().unwrap().port().to_string();
    let script = String::from_iter(blocks).replace("8000", "8080").replace("8080", &port);

    let folder = tempfile::tempdir().unwrap();
    copy(tiny, &folder.path().join("my-model"));
    let binaries = Path::new(env!("CARGO_BIN_EXE_penstock")).parent().unwrap();
    let mut bash = Command::new("bash");
    bash.arg("-c").arg(format!("{PRELUDE}\n{script}")).current_dir(&folder).env_clear();
    bash.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    bash.envs([("HOSTNAME", "127.0.0.1"), ("DEVICE", "cpu"), ("SAGEMAKER_BIND_TO_PORT", &port)]);
    let output = bash.env("HOME", folder.path()).env("TMPDIR", folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[test]
fn a_batch_transform_reads_its_archive_and_its_key() {
    let printed = follow("A SageMaker batch transform", &Tiny::encoder("bert-classifier"));
    let [first, second, in_bulk @ ..] = &printed[..] else { panic!("{printed:?}") };
    assert!(first[0]["label"].is_string() && second[0]["score"].is_number(), "{printed:?}");
    assert_eq!(
        in_bulk.iter().map(|record| &record["label"]).collect::<Vec<_>>(),
        [&first[0]["label"], &second[0]["label"]]
    );
}

#[test]
fn an_embedding_model_answers_tritons_protocol() {
    let printed = follow("A private embedding model", &Tiny::encoder("bert"));
    let [metadata, reply] = &printed[..] else { panic!("{printed:?}") };
    assert_eq!(metadata["outputs"], json!([{"name": "embedding", "datatype": "FP32", "shape": [-1, 18]}]));
    assert_eq!((&reply["outputs"][0]["shape"], list(&reply["outputs"][0]["data"]).len()), (&json!([2, 18]), 36));
}

#[test]
fn a_config_with_a_null_field_serves() {
    let tiny = Tiny::new("t5");
    tiny.set("config.json", json!({"n_positions": null, "layer_norm_epsilon": null}));
    let printed = follow("A null field", &tiny);
    let [index, reply] = &printed[..] else { panic!("{printed:?}") };
    assert_mentions(&index.to_string(), &["translator", "READY"]);
    assert!(reply["text_output"].is_string(), "{reply}");
}
