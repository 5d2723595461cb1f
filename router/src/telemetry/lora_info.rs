//! `vllm:lora_requests_info`, by which llm-d sends a request to a server that has its adapter.
//!
//! Its labels are its data, and its value is the time. A recorder would keep every set of labels that there has ever
//! been, so the one current series is written here.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

const NAME: &str = "vllm:lora_requests_info";

/// llm-d reads only the newest series, so one speaks for all models.
#[derive(Default)]
pub(crate) struct LoraInfo {
    /// How many adapters can be loaded at once.
    pub(crate) most: usize,
    pub(crate) running: BTreeSet<String>,
    pub(crate) waiting: BTreeSet<String>,
}

impl LoraInfo {
    pub(crate) fn render(&self) -> String {
        let [running, waiting] = [&self.running, &self.waiting].map(|names| {
            let list = Vec::from_iter(names.iter().map(String::as_str)).join(",");
            list.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
        });
        let (most, now) = (self.most, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64());
        let labels =
            format!(r#"max_lora="{most}",running_lora_adapters="{running}",waiting_lora_adapters="{waiting}""#);
        format!("# TYPE {NAME} gauge\n{NAME}{{{labels}}} {now}\n")
    }
}
