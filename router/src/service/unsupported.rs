//! The fields of other servers and of transformers that would change a reply. Where one is not honoured, it is refused
//! by name, unless it has the value that turns it off.

use serde_json::Value;

use self::Off::{Absent, Empty, Number, True};

/// What turns a setting off, beside null.
#[derive(Clone, Copy)]
pub(crate) enum Off {
    /// Only null does.
    Absent,
    /// False, 0, or an empty text, list or object, with which clients fill the fields that they do not use.
    Empty,
    /// This number, false, or something empty.
    Number(f64),
    True,
}

/// Transformers' settings that nothing here applies, from a request or from a generation config.
pub(crate) const ANYWHERE: &[(&str, Off)] = &[
    ("constraints", Empty),
    ("dola_layers", Empty),
    ("encoder_no_repeat_ngram_size", Empty),
    ("encoder_repetition_penalty", Number(1.0)),
    ("epsilon_cutoff", Empty),
    ("eta_cutoff", Empty),
    ("exponential_decay_length_penalty", Empty),
    ("force_words_ids", Empty),
    ("forced_decoder_ids", Empty),
    ("guidance_scale", Number(1.0)),
    ("max_time", Empty),
    ("num_beam_groups", Number(1.0)),
    ("penalty_alpha", Empty),
    ("token_healing", Empty),
    ("top_h", Empty),
    ("watermarking_config", Empty),
];

/// The fields that a request may set only on a route that reads them itself. Most have no such route.
pub(crate) const IN_A_REQUEST: &[(&str, Off)] = &[
    // Transformers' generation config, its pipelines and its chat templates have these.
    ("add_generation_prompt", True),
    ("bad_words_ids", Empty),
    ("begin_suppress_tokens", Empty),
    ("chat_template", Empty),
    ("continue_final_message", Empty),
    ("decoder_start_token_id", Absent),
    ("documents", Empty),
    ("generate_kwargs", Empty),
    ("generate_parameters", Empty),
    ("generation_config", Empty),
    ("generation_parameters", Empty),
    ("handle_long_generation", Empty),
    ("max_length", Empty),
    ("num_return_sequences", Number(1.0)),
    ("prefix", Empty),
    ("renormalize_logits", Empty),
    ("return_tensors", Empty),
    ("return_type", Empty),
    ("sequence_bias", Empty),
    ("suppress_tokens", Empty),
    ("tokenizer_encode_kwargs", Empty),
    // These are TGI's.
    ("best_of", Number(1.0)),
    ("decoder_input_details", Empty),
    ("grammar", Empty),
    ("return_full_text", Empty),
    ("top_n_tokens", Empty),
    ("truncate", Empty),
    ("watermark", Empty),
    // These are OpenAI's and Anthropic's.
    ("audio", Empty),
    ("container", Empty),
    ("context_management", Empty),
    ("echo", Empty),
    ("functions", Empty),
    ("logprobs", Empty),
    ("mcp_servers", Empty),
    ("moderation", Empty),
    ("n", Number(1.0)),
    ("response_format", Empty),
    ("suffix", Empty),
    ("tools", Empty),
    ("top_logprobs", Empty),
    ("web_search_options", Absent),
    // These are vLLM's.
    ("guided_choice", Empty),
    ("guided_grammar", Empty),
    ("guided_json", Absent),
    ("guided_regex", Empty),
    ("guided_whitespace_pattern", Empty),
    ("include_reasoning", True),
    ("logits_processors", Empty),
    ("logprob_token_ids", Empty),
    ("lora_request", Empty),
    ("prompt_embeds", Empty),
    ("prompt_logprobs", Absent),
    ("repetition_detection", Empty),
    ("return_prompt_text", Empty),
    ("return_token_ids", Empty),
    ("return_tokens_as_token_ids", Empty),
    ("structural_tag", Empty),
    ("structured_outputs", Empty),
    ("use_beam_search", Empty),
    ("vllm_xargs", Empty),
    ("watermarking", Empty),
    // These are llama.cpp's.
    ("dry_multiplier", Empty),
    ("dynatemp_range", Empty),
    ("json_schema", Absent),
    ("mirostat", Empty),
    ("n_predict", Number(-1.0)),
    ("repeat_penalty", Number(1.0)),
    ("xtc_probability", Empty),
];

impl Off {
    pub(crate) fn is(self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null) => true,
            (Absent, _) => false,
            (True, value) => *value == true,
            (_, Value::Bool(is_on)) => !is_on,
            (_, Value::String(text)) => text.is_empty(),
            (_, Value::Array(items)) => items.is_empty(),
            (_, Value::Object(fields)) => fields.is_empty(),
            (Empty, number) => *number == 0.0,
            (Number(off), number) => *number == off,
        }
    }
}

/// The first of `settings` that `fields` turns on.
pub(crate) fn first_on<'a>(fields: &Value, settings: impl IntoIterator<Item = &'a (&'a str, Off)>) -> Option<&'a str> {
    settings.into_iter().find(|(name, off)| !off.is(&fields[name])).map(|(name, _)| *name)
}
