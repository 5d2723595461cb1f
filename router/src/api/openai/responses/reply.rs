//! The shapes of a response and of its events.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::request::{Reasoning, Tool, ToolChoice};
use crate::api::openai::logprobs::TokenLogprob;
use crate::http::TextOr;
use crate::id::fresh_id;
use crate::service::Generation;

#[derive(Default, Serialize, ToSchema)]
#[schema(as = Response)]
pub(crate) struct Reply {
    id: String,
    object: &'static str,
    created_at: i64,
    pub(super) completed_at: Option<i64>,
    model: String,
    pub(super) status: Status,
    pub(super) error: Option<Failure>,
    pub(super) incomplete_details: Option<IncompleteDetails>,
    pub(super) output: Vec<Item>,
    pub(super) usage: Option<Usage>,
    store: bool,
    background: bool,
    previous_response_id: Option<String>,
    /// Always `disabled`: an input that is too long is refused.
    truncation: &'static str,
    #[serde(flatten)]
    asked: EchoedSettings,
}

/// What a response repeats of its request.
#[derive(Default, Deserialize, Serialize, ToSchema)]
#[schema(as = ResponseAsked)]
pub(super) struct EchoedSettings {
    instructions: Option<String>,
    max_output_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_logprobs: Option<usize>,
    tools: Option<Vec<Tool>>,
    #[schema(inline)]
    tool_choice: Option<TextOr<ToolChoice>>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Reasoning>,
    text: Option<Map<String, Value>>,
    metadata: Option<Map<String, Value>>,
}

impl Reply {
    pub(super) fn new(model: String, mut asked: EchoedSettings) -> Self {
        asked.tools.get_or_insert_default();
        asked.tool_choice.get_or_insert(TextOr::Text("auto".into()));
        asked.parallel_tool_calls.get_or_insert(true);
        asked.text.get_or_insert_default().entry("format").or_insert(json!({"type": "text"}));
        asked.metadata.get_or_insert_default();
        let (id, created_at) = (fresh_id("resp"), chrono::Utc::now().timestamp());
        Self { id, object: "response", created_at, model, truncation: "disabled", asked, ..Self::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
pub(super) enum Status {
    #[default]
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseFailure)]
pub(super) struct Failure {
    pub(super) code: &'static str,
    pub(super) message: String,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "reason", rename_all = "snake_case")]
#[schema(as = ResponseIncompleteDetails)]
pub(super) enum IncompleteDetails {
    MaxOutputTokens,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseItem)]
pub(super) struct Item {
    pub(super) id: String,
    pub(super) status: Status,
    #[serde(flatten)]
    pub(super) kind: ItemKind,
}

/// `content` has one part, except in the event that adds the item.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseItemKind)]
pub(super) enum ItemKind {
    Reasoning { summary: [String; 0], content: Vec<Content> },
    Message { role: &'static str, content: Vec<Content> },
    FunctionCall { call_id: String, name: String, arguments: String },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseContent)]
pub(super) enum Content {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [String; 0], logprobs: Vec<TokenLogprob> },
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseUsage)]
pub(super) struct Usage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseInputDetails)]
struct InputDetails {
    cached_tokens: usize,
    /// Always 0: every prompt is cached, unasked.
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseOutputDetails)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl Usage {
    pub(super) fn of(generation: &Generation) -> Self {
        let Generation { input_tokens, cached_tokens, output_tokens, reasoning_tokens, .. } = *generation;
        Self {
            input_tokens,
            input_tokens_details: InputDetails { cached_tokens, cache_write_tokens: 0 },
            output_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens },
            total_tokens: input_tokens + output_tokens,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseEvent)]
pub(super) struct Numbered<'a> {
    #[serde(flatten)]
    pub(super) event: Event<'a>,
    /// An event about an item has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) output_index: Option<usize>,
    /// The count starts at 0.
    pub(super) sequence_number: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
#[schema(as = ResponseEventKind)]
pub(super) enum Event<'a> {
    #[serde(rename = "response.created")]
    Created { response: &'a Reply },
    #[serde(rename = "response.in_progress")]
    InProgress { response: &'a Reply },
    #[serde(rename = "response.output_item.added")]
    ItemAdded { item: &'a Item },
    #[serde(rename = "response.content_part.added")]
    PartAdded { item_id: &'a str, content_index: usize, part: &'a Content },
    #[serde(rename = "response.reasoning_text.delta")]
    ReasoningDelta { item_id: &'a str, content_index: usize, delta: &'a str },
    #[serde(rename = "response.reasoning_text.done")]
    ReasoningDone { item_id: &'a str, content_index: usize, text: &'a str },
    #[serde(rename = "response.output_text.delta")]
    TextDelta { item_id: &'a str, content_index: usize, delta: &'a str, logprobs: &'a [TokenLogprob] },
    #[serde(rename = "response.output_text.done")]
    TextDone { item_id: &'a str, content_index: usize, text: &'a str, logprobs: &'a [TokenLogprob] },
    #[serde(rename = "response.function_call_arguments.delta")]
    ArgumentsDelta { item_id: &'a str, delta: &'a str },
    #[serde(rename = "response.function_call_arguments.done")]
    ArgumentsDone { item_id: &'a str, name: &'a str, arguments: &'a str },
    #[serde(rename = "response.content_part.done")]
    PartDone { item_id: &'a str, content_index: usize, part: &'a Content },
    #[serde(rename = "response.output_item.done")]
    ItemDone { item: &'a Item },
    #[serde(rename = "response.completed")]
    Completed { response: &'a Reply },
    #[serde(rename = "response.incomplete")]
    Incomplete { response: &'a Reply },
    #[serde(rename = "error")]
    Error { code: &'a str, message: &'a str, param: Option<&'a str> },
    #[serde(rename = "response.failed")]
    Failed { response: &'a Reply },
}
