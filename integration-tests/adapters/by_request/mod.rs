//! Adapters that requests choose, beside each other and their base.

mod cuda;
mod folder;
mod other_models;
mod recorded;
mod routes;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Launch, Server, Tiny, list, with};

const WEIGHTS: &str = "adapter_model.safetensors";
const PROMPT: &str = "t5 t9 t4 t21 t8 t8 t30 t12 t6 t17 t5 t9 t4 t21 t8 t8 t30 t12 t6 t17 t11";

/// Serves each of the `adapters` under its name.
fn beside(base: Launch, adapters: &[(&str, &Tiny)]) -> Launch {
    let named = adapters.iter().map(|(name, adapter)| format!("{name}={}", adapter.folder().display()));
    base.env("LORA_ADAPTERS", Vec::from_iter(named).join(","))
}

/// A recorded adapter with its `B`s multiplied by `factor`, which makes it another adapter.
fn scaled(name: &str, factor: f32) -> Tiny {
    let (mut adapter, _) = Tiny::adapter(name);
    for (_, (_, values)) in adapter.tensors.iter_mut().filter(|(name, _)| name.contains("lora_B")) {
        values.iter_mut().for_each(|value| *value *= factor);
    }
    adapter.save(WEIGHTS, &adapter.tensors);
    adapter
}

/// Overwrites the files in place, as a trainer does.
fn copy(adapter: &Tiny, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    ["adapter_config.json", WEIGHTS]
        .into_iter()
        .for_each(|file| _ = std::fs::copy(adapter.path(file), to.join(file)).unwrap());
}

/// The recording's cases, for the adapter of this name.
fn cases_of(tiny: &Tiny, name: Option<&str>) -> Vec<Value> {
    let choose =
        |case: &Value| with(case, json!({"parameters": with(&case["parameters"], json!({"adapter_id": name}))}));
    list(&tiny.recording["cases"]).iter().take(4).map(choose).collect()
}

/// Each token with its logprob.
fn tokens(server: &Server, adapter: Option<&str>) -> Value {
    let parameters = json!({"max_new_tokens": 12, "ignore_eos": true, "adapter_id": adapter});
    server.generate(PROMPT, parameters)["details"]["tokens"].take()
}

/// The status and the body of a reply.
fn refusal(server: &Server, route: &str, body: Value) -> (u16, String) {
    let reply = server.post(route, &body);
    (reply.status().as_u16(), reply.text().unwrap())
}
