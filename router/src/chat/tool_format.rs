//! How each family of models writes a tool call.

use std::hash::{DefaultHasher, Hash, Hasher};

use rand::distr::{Alphanumeric, SampleString};

pub(super) const CALL: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
pub(super) const FUNCTION: &str = "<function=";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";
/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolCallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, which is also Qwen's.
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, which is Qwen3-Coder's.
    Qwen3Coder,
    /// `{"name": "f", "parameters": {}}`, as the whole reply or after `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`
    MistralNamed,
}

impl ToolCallFormat {
    /// Detects the format from a chat template's source. Returns `None` if it takes no tools, or has a format that is
    /// not known.
    pub(super) fn of(template: &str) -> Option<Self> {
        let has = |text: &str| template.contains(text);
        match () {
            () if !has("tools") => None,
            () if has(TOOL_CALLS) => Some(if has(ARGS) { Self::MistralNamed } else { Self::MistralList }),
            () if has(CALL) && has(FUNCTION) => Some(Self::Qwen3Coder),
            // GLM puts tags of its own between the same two.
            () if has(CALL) => (!has("<arg_key>")).then_some(Self::Hermes),
            () => (has(PYTHON_TAG) || has("ipython") && has("parameters")).then_some(Self::Llama),
        }
    }

    pub(super) fn opener(self) -> &'static str {
        self.markers()[0]
    }

    /// Lists the format's markers, each of which may be a special token. The first opens a call.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Qwen3Coder => &[CALL, CALL_END],
            Self::Llama => &[PYTHON_TAG],
            Self::MistralList | Self::MistralNamed => &[TOOL_CALLS, CALL_ID, ARGS],
        }
    }

    pub(super) fn is_mistral(self) -> bool {
        self.opener() == TOOL_CALLS
    }

    pub(super) fn new_id(self) -> String {
        let letters = |count| Alphanumeric.sample_string(&mut rand::rng(), count);
        if self.is_mistral() { letters(MISTRAL_ID) } else { format!("call_{}", letters(24)) }
    }

    /// Turns a client's call id into one that the template accepts. A call and its result still get the same id.
    pub(super) fn fit_id(self, id: &str) -> String {
        if !self.is_mistral() || id.len() == MISTRAL_ID && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return id.to_owned();
        }
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        format!("{:016x}", hasher.finish())[..MISTRAL_ID].to_owned()
    }
}
