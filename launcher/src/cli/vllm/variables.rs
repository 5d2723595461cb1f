//! vLLM's environment variables. Nearly all of them tune its kernels and processes, and are harmless.

use super::Translation;

const API_KEY: &str = "VLLM_API_KEY";
/// Each with the flag that takes its value.
const HONOURED: &[(&str, &str)] = &[
    (API_KEY, "--api-key"),
    ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "--idle-timeout"),
    ("VLLM_LORA_RESOLVER_CACHE_DIR", "--lora-dir"),
    ("VLLM_MAX_N_SEQUENCES", "--max-best-of"),
    ("VLLM_MAX_COMPLETION_PROMPTS", "--max-client-batch-size"),
    ("VLLM_MAX_STOP_STRINGS", "--max-stop-sequences"),
    ("VLLM_IMAGE_FETCH_TIMEOUT", "--media-fetch-timeout"),
    ("VLLM_MAX_IMAGE_PIXELS", "--max-image-pixels"),
];
const SWITCHES: &[(&str, &str)] = &[("VLLM_BATCH_INVARIANT", "--batch-invariant")];
/// Each with the flag that stands for turning it off.
const ON_BY_DEFAULT: &[(&str, &str)] = &[("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "--max-media-redirects=0")];
/// The log reads this one itself, also in the shards.
const LOG_LEVEL: &str = "VLLM_LOGGING_LEVEL";

/// Each is refused unless it is off.
const REFUSED: &[(&str, &str)] = &[
    ("VLLM_USE_MODELSCOPE", "models come from the Hugging Face hub, or from a folder"),
    ("VLLM_MODEL_REDIRECT_PATH", "name the model's folder itself, and its name with --served-model-name"),
    ("VLLM_LORA_RESOLVER_HF_REPO_LIST", "name the adapters with --lora-modules, or put them in a --lora-dir"),
    ("VLLM_SYSTEM_START_DATE", "a chat template reads today's date"),
];

impl Translation {
    pub(super) fn add_variable(&mut self, name: &str, value: &str) {
        let find = |table: &[(&str, &'static str)]| table.iter().find(|(known, _)| *known == name).map(|it| it.1);
        // Compose files often set a variable to nothing. A key that came out empty must not open the server, though.
        if !name.starts_with("VLLM_") || name == LOG_LEVEL || value.is_empty() && name != API_KEY {
            return;
        }
        let is_on = !["0", "false"].contains(&value.to_lowercase().as_str());
        if let Some(flag) = find(ON_BY_DEFAULT) {
            return self.flags.extend((!is_on).then(|| flag.into()));
        }
        match (find(HONOURED), find(SWITCHES), find(REFUSED)) {
            (Some(flag), ..) => self.flags.push(format!("{flag}={value}")),
            (_, Some(flag), _) => self.flags.extend(is_on.then(|| flag.into())),
            (.., Some(why)) => self.refusals.extend(is_on.then(|| format!("{name} is not supported: {why}"))),
            _ => self.harmless.push(name.into()),
        }
    }
}
