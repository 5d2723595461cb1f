//! `/v1/chat/completions`.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::Options;
use super::reply::{ErrorBody, FinishReason, Refusal, Reply, Stamp, Streaming, Usage};
use crate::Service;
use crate::error::{Error, require};
use crate::generation::{Generation, Piece, Word};
use crate::http::{Body, Timing};
use crate::knobs::Knobs;
use crate::request::{GenerationRequest, Input};
use crate::text::{Conversation, Message};

#[derive(Deserialize, ToSchema)]
pub(crate) struct ChatBody {
    #[serde(flatten)]
    own: ChatOptions,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    knobs: Knobs,
}

#[derive(Deserialize, ToSchema)]
struct ChatOptions {
    /// A last message from the assistant is continued.
    messages: Vec<ChatMessage>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    /// More variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Only `"none"` and `"auto"`, since no tools are taken.
    #[schema(value_type = Option<String>)]
    tool_choice: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ChatMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    /// Must be empty.
    #[schema(value_type = Option<Vec<Object>>)]
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a `type`")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// Only `text`.
    r#type: String,
    text: Option<String>,
}

impl ChatMessage {
    fn into_message(self, index: usize) -> Result<Message, Error> {
        let field = |name: &str| format!("messages[{index}].{name}");
        if self.tool_calls.is_some_and(|calls| !calls.is_empty()) {
            return Err(Error::unsupported(&field("tool_calls")));
        }
        let text_of = |ContentPart { r#type: kind, text }: ContentPart| match text {
            Some(text) if kind == "text" => Ok(text),
            _ => Err(Error::invalid(
                field("content"),
                format!("takes only parts with `text`. Given: a part of type {kind:?}"),
            )),
        };
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts.into_iter().map(text_of).collect::<Result<_, _>>()?,
            None if self.role == "assistant" => String::new(),
            None => return Err(Error::invalid(field("content"), "is required")),
        };
        let role = if self.role == "developer" { "system".to_owned() } else { self.role };
        Ok(Message { role, content, name: self.name })
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChatChoice {
    index: u32,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Turn),
    /// In a stream.
    Delta(Turn),
}

#[derive(Serialize, ToSchema)]
struct Turn {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl TokenLogprob {
    fn of(word: &Word) -> Self {
        Self {
            token: word.text.clone(),
            logprob: word.logprob,
            bytes: word.text.clone().into_bytes(),
            top_logprobs: None,
        }
    }
}

impl ChatChoice {
    /// Some pieces of one choice: at least one.
    fn new(pieces: &[Piece], wrap: fn(Turn) -> Said, begins: bool, logprobs: bool) -> Self {
        let entry = |piece: &Piece| TokenLogprob {
            top_logprobs: Some(piece.top.iter().map(TokenLogprob::of).collect()),
            ..TokenLogprob::of(&piece.word)
        };
        let (content, last) = (pieces.iter().map(|piece| piece.text.as_str()).collect(), &pieces[pieces.len() - 1]);
        Self {
            index: last.choice,
            said: wrap(Turn { role: begins.then_some("assistant"), content }),
            logprobs: logprobs.then(|| ChatLogprobs { content: pieces.iter().map(entry).collect() }),
            finish_reason: last.ending.map(Into::into),
        }
    }
}

#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatBody, responses(
    (status = 200, description = "The choices, or with `stream` an event for each token", body = Reply<ChatChoice>),
    (status = "4XX", description = "400 invalid, 429 overloaded", body = ErrorBody),
))]
pub(crate) async fn chat(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Refusal> {
    let ChatBody { own, options, knobs } =
        ChatBody { own: body.parse()?, options: body.parse()?, knobs: body.knobs(&["tools", "functions", "audio"])? };
    if own.tool_choice.is_some_and(|choice| choice != "none" && choice != "auto") {
        return Err(Error::unsupported("tool_choice").into());
    }
    require("messages", Some(own.messages.len()), "at least 1 message", |count| count > 0)?;
    let messages = own.messages.into_iter().enumerate().map(|(index, message)| message.into_message(index));
    let messages: Vec<Message> = messages.collect::<Result<_, _>>()?;
    let timing = Timing::start(&service.identity.device, messages.iter().map(|it| it.content.chars().count()).sum());
    let top = own.top_logprobs.unwrap_or(0);
    let logprobs = own.logprobs.unwrap_or(top > 0);

    let settings = options.settings(knobs, "messages", "top_logprobs", top)?;
    let chat = Conversation { messages, variables: own.chat_template_kwargs.unwrap_or_default() };
    let mut generations =
        [service.generate_one(GenerationRequest { inputs: vec![Input::Chat(chat)], settings }).await?];
    let model = options.model.as_ref().filter(|name| *name != "tgi").unwrap_or(&service.identity.model_id);
    if options.streams() {
        let stamp = Stamp::new("chatcmpl", "chat.completion.chunk", &format!("{model:.256}"));
        let (streaming, mut begun) = (Streaming { stamp, timing, usage: options.streams_usage() }, HashSet::new());
        return Ok(streaming.reply(generations.into(), move |_, _: &Generation, piece| {
            let begins = begun.insert(piece.choice);
            ChatChoice::new(&[piece], Said::Delta, begins, logprobs)
        }));
    }
    let stamp = Stamp::new("chatcmpl", "chat.completion", model);
    let outputs = generations[0].outputs().await?;
    let choices = outputs.iter().map(|output| ChatChoice::new(&output.0, Said::Message, true, logprobs)).collect();
    Ok((timing.headers(&generations), Json(Reply { stamp, choices, usage: Some(Usage::of(&generations)) }))
        .into_response())
}
