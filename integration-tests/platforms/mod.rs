//! SageMaker's contract and KServe's protocol.

mod invocations;
mod jobs;
mod memory;
mod recipes;
mod records;
mod repository;
mod serve;
mod tensors;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Launch, Server, Tiny};

/// `penstock serve`, which does not read `PORT`.
fn serve(model: impl AsRef<Path>) -> Launch {
    Launch::bare().flags("serve").env("SAGEMAKER_BIND_TO_PORT", "0").env("HF_MODEL_ID", model.as_ref())
}

/// The status and the text of the reply.
fn invoke(server: &Server, kind: &str, accept: &str, body: impl Into<Vec<u8>>) -> (u16, String) {
    let request = server.request("/invocations").header("content-type", kind).header("accept", accept);
    let reply = request.body(body.into()).send().unwrap();
    (reply.status().as_u16(), reply.text().unwrap())
}

#[track_caller]
fn lines((status, text): (u16, String)) -> Vec<Value> {
    assert_eq!(status, 200, "{text}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// What `/generate` makes of `inputs`, greedily and in `length` tokens.
fn generated(server: &Server, inputs: &str, length: usize) -> String {
    server.generate(inputs, json!({"max_new_tokens": length}))["generated_text"].as_str().unwrap().into()
}

fn copy(tiny: &Tiny, to: &Path) {
    fn folder(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().flatten() {
            let (from, to) = (entry.path(), to.join(entry.file_name()));
            if from.is_dir() { folder(&from, &to) } else { _ = fs::copy(from, to).unwrap() }
        }
    }
    folder(tiny.folder(), to);
}
