//! How much one request may ask for, and all of them together.

use std::num::{NonZeroU32, NonZeroUsize};

use clap::Args;
use clap::builder::BoolishValueParser;

use super::images::ImageFlags;
use super::seconds::Seconds;

#[derive(Args)]
pub struct LimitFlags {
    /// The longest prompt or source [default: as long as the total allows].
    #[arg(long, env)]
    pub max_input_tokens: Option<NonZeroUsize>,
    /// The older name of --max-input-tokens.
    #[arg(long, env, conflicts_with = "max_input_tokens")]
    pub max_input_length: Option<NonZeroUsize>,
    /// The longest prompt and output together; of an encoder-decoder, the longest output with its start token
    /// [default: the least that the model, its tokenizer and the cache allow].
    #[arg(long, env)]
    pub max_total_tokens: Option<NonZeroUsize>,
    /// Tokens that the KV cache holds, for all requests together. It also bounds the recurrent states of a hybrid
    /// [default: sized from the free memory].
    #[arg(long, env)]
    pub max_batch_total_tokens: Option<NonZeroUsize>,
    /// Prompt tokens prefilled in one step (chunked prefill). Running streams wait that long for their next token
    /// [default: 512 on the CPU; 2048 to 8192 on GPUs, by their free memory].
    #[arg(long, env)]
    pub max_batch_prefill_tokens: Option<NonZeroUsize>,
    /// The most requests in one step.
    #[arg(long, env)]
    pub max_batch_size: Option<NonZeroUsize>,
    /// The most generations that may be running or queued. One more gets 429 [default: 128 on the CPU; 128 to 1024
    /// on GPUs, by their free memory].
    #[arg(long, env)]
    pub max_concurrent_requests: Option<NonZeroUsize>,
    /// The largest `n` or `best_of`.
    #[arg(long, env, default_value = "128")]
    pub max_best_of: NonZeroU32,
    /// The largest `num_beams`.
    #[arg(long, env, default_value = "32")]
    pub max_beams: NonZeroUsize,
    /// The most stop strings in a request.
    #[arg(long, env, default_value = "32")]
    pub max_stop_sequences: usize,
    /// The largest `top_n_tokens` or `top_logprobs`.
    #[arg(long, env, default_value = "20")]
    pub max_top_n_tokens: usize,
    /// The most prompts or texts in one request [default: 128, or 2048 to classify, embed or rerank].
    #[arg(long, env)]
    pub max_client_batch_size: Option<NonZeroUsize>,
    #[command(flatten, next_help_heading = "Images")]
    pub images: ImageFlags,
}

#[derive(Args)]
pub struct TextFlags {
    /// The largest JSON schema, regex or set of tools for structured output.
    #[arg(long, env, value_name = "BYTES", default_value = "262144")]
    pub max_schema_bytes: usize,
    /// How long the grammar of one of those may take to compile. 0 is no limit.
    #[arg(long, env, value_name = "SECONDS", default_value = "5")]
    pub grammar_timeout: Seconds,
    /// Refuse structured output, and the tool calls that need it.
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub disable_grammar_support: bool,
    /// Instructions that the chat template may run for one request.
    #[arg(long, env, default_value = "20000000")]
    pub max_template_steps: u64,
    /// How far output may get ahead of a client that reads slowly, before its request fails.
    #[arg(long, env, default_value = "65536")]
    pub max_unread_tokens: NonZeroUsize,
    /// Large pieces of work that run at once, such as tokenizing a long text, decoding images or writing a long reply.
    #[arg(long, env, default_value = "2")]
    pub validation_workers: usize,
}
