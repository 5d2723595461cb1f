//! Multimodal models, whose text model is saved inside a wrapper, beside towers for images or audio. Text never passes
//! through a tower, and the resolver finds the text model's prefix by itself.

use crate::config::Config;

struct Wrapper {
    model_type: &'static str,
    text: Text,
    /// The default of its own `tie_word_embeddings`.
    ties: bool,
}

/// The `model_type` of the text model.
enum Text {
    Always(&'static str),
    /// Unless `text_config` names another.
    Usually(&'static str),
    /// Its fields may also be at the top of the config, where transformers 4 saved them.
    Flat(&'static str),
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "gemma3", text: Text::Always("gemma3_text"), ties: true },
    Wrapper { model_type: "gemma4", text: Text::Always("gemma4_text"), ties: true },
    Wrapper { model_type: "gemma4_unified", text: Text::Always("gemma4_unified_text"), ties: true },
    Wrapper { model_type: "idefics3", text: Text::Usually("llama"), ties: false },
    Wrapper { model_type: "llama4", text: Text::Always("llama4_text"), ties: false },
    Wrapper { model_type: "mistral3", text: Text::Usually("mistral"), ties: true },
    Wrapper { model_type: "qwen2_5_vl", text: Text::Flat("qwen2_5_vl_text"), ties: false },
    Wrapper { model_type: "qwen2_vl", text: Text::Flat("qwen2_vl_text"), ties: false },
    Wrapper { model_type: "qwen3_5", text: Text::Always("qwen3_5_text"), ties: false },
    Wrapper { model_type: "qwen3_5_moe", text: Text::Always("qwen3_5_moe_text"), ties: false },
    Wrapper { model_type: "qwen3_vl", text: Text::Always("qwen3_vl_text"), ties: false },
    Wrapper { model_type: "qwen3_vl_moe", text: Text::Always("qwen3_vl_moe_text"), ties: false },
    Wrapper { model_type: "qwen4", text: Text::Always("qwen4_text"), ties: false },
    Wrapper { model_type: "qwen4_exp", text: Text::Always("qwen4_exp_text"), ties: false },
    Wrapper { model_type: "qwen4_moe", text: Text::Always("qwen4_moe_text"), ties: false },
    Wrapper { model_type: "smolvlm", text: Text::Usually("llama"), ties: false },
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    WRAPPERS.iter().map(|wrapper| wrapper.model_type)
}

/// If the config is a wrapper's, returns its `model_type` and the config of its text model.
pub(super) fn text_model(config: &Config) -> Option<(&'static str, Config)> {
    let model_type = config.peek("model_type")?.as_str()?;
    let wrapper = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type)?;
    if !matches!(wrapper.text, Text::Flat(_)) {
        config.require("text_config");
    }
    let section = config.section("text_config");
    let text_type = match (&wrapper.text, &section) {
        (Text::Usually(usual), Some(section)) => section.text("model_type", usual),
        (Text::Always(name) | Text::Usually(name) | Text::Flat(name), _) => (*name).into(),
    };
    let mut text = section.unwrap_or_else(|| config.clone());
    // Transformers 5 reads the wrapper's field and transformers 4 the text model's, and either may have left the head out.
    let ties = config.or("tie_word_embeddings", wrapper.ties) || text.or("tie_word_embeddings", false);
    text.set("tie_word_embeddings", ties);
    text.set("model_type", text_type);
    text.set("architectures", config.peek("architectures").cloned());
    Some((wrapper.model_type, text))
}
