mod hub;
mod scripted;
mod server;
mod streamer;
pub mod tiny;

use serde_json::Value;

pub use self::hub::{Fault, MockHub, Tags};
pub use self::server::{Launch, Server};
pub use self::streamer::Streamer;
pub use self::tiny::{Tiny, weights};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn recording_path(file: &str) -> String {
    format!("{}/../integration-tests/recorded/{file}", env!("CARGO_MANIFEST_DIR"))
}

/// What `record.py` wrote for `name`.
pub fn recorded(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(recording_path(&format!("{name}.json"))).unwrap()).unwrap()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// The value at `pointer` in each of `items`.
pub fn column<'a>(items: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<Value> {
    items.into_iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

/// The strings at `pointer` in `items`, joined.
pub fn joined<'a>(items: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    column(items, pointer).iter().filter_map(Value::as_str).collect()
}

/// `base` with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let mut fields = base.as_object().unwrap().clone();
    fields.extend(more.as_object().unwrap().clone());
    fields.into()
}

/// Calls `work` for all of `items` at once.
pub fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Waits for something that takes moments on an idle machine.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("it never came true that {what}");
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}
