//! One server with several models.

mod file;
mod lifetimes;
mod routing;
mod sharing;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{Launch, Server, Tiny, list, with};

/// A model of a `--models-file`, with `more` flags.
pub fn entry(name: &str, tiny: &Tiny, more: Value) -> Value {
    with(&json!({"model-id": tiny.folder(), "served-model-name": name}), more)
}

/// The server reads the file as it starts.
pub fn with_file(text: impl AsRef<[u8]>) -> (Launch, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    (Launch::bare().env("MODELS_FILE", file.path()), file)
}

#[track_caller]
pub fn serve(models: &[Value], flags: &str) -> Server {
    let (launch, _file) = with_file(json!({"models": models}).to_string());
    launch.flags(flags).start()
}

/// A metric of the model that has this `name`, if it has no other labels.
pub fn metric(server: &Server, metric: &str, name: &str) -> f64 {
    server.metric(&format!("{metric}{{model=\"{name}\"}}"))
}

fn get(server: &Server, route: &str) -> Value {
    server.get(route).json().unwrap()
}

/// This `field` of each model that /v1/models lists.
fn listed(server: &Server, field: &str) -> Vec<Value> {
    list(&get(server, "/v1/models")["data"]).iter().map(|model| model[field].clone()).collect()
}

fn request(name: impl Into<Value>) -> Value {
    json!({"model": name.into(), "inputs": "t5 t6 t7", "parameters": {"max_new_tokens": 6, "details": true}})
}

/// The tokens and their logprobs, which differ between any two models.
#[track_caller]
fn tokens(server: &Server, name: impl Into<Value>) -> Value {
    server.json("/generate", &request(name))["details"]["tokens"].take()
}

/// The same of a server that has only this model.
fn tokens_alone(tiny: &Tiny) -> Value {
    tokens(&tiny.launch().start(), "any name")
}
