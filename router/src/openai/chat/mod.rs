//! `/v1/chat/completions`.

mod message;
mod reply;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::message::ChatMessage;
use self::reply::{ChatChoice, Chunker};
pub(super) use self::reply::{LogprobWriter, TokenLogprob};
use self::tools::ToolOptions;
use super::Options;
use super::reply::{Refusal, Reply, Stamp, Streaming, Usage};
use crate::Service;
use crate::chat::Chat;
use crate::error::{Error, require};
use crate::generation::Generation;
use crate::http::{Body, Timing};
use crate::knobs::Knobs;
use crate::request::{GenerationRequest, Input};

/// Not `prediction` or `store`, which change no reply.
const UNSUPPORTED: &[&str] = &["audio", "functions", "guided_grammar", "moderation", "web_search_options"];

#[derive(Deserialize, ToSchema)]
pub(crate) struct ChatBody {
    #[serde(flatten)]
    own: ChatOptions,
    #[serde(flatten)]
    tools: ToolOptions,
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
    /// A variable for the chat template. It also sets `enable_thinking`, which `none` turns off.
    reasoning_effort: Option<String>,
    /// Only `text`.
    modalities: Option<Vec<String>>,
}

impl ChatBody {
    pub(crate) fn read(body: &Body) -> Result<Self, Error> {
        Ok(Self { own: body.parse()?, tools: body.parse()?, options: body.parse()?, knobs: body.knobs(UNSUPPORTED)? })
    }

    /// Without the settings for its reply.
    pub(crate) fn into_chat(self) -> Result<Chat, Error> {
        self.own.into_chat(self.tools)
    }
}

impl ChatOptions {
    fn into_chat(self, tools: ToolOptions) -> Result<Chat, Error> {
        if let Some(other) = self.modalities.iter().flatten().find(|modality| *modality != "text") {
            return Err(Error::invalid("modalities", format!("can only be text. Given: {other:?}")));
        }
        require("messages", Some(self.messages.len()), "at least 1 message", |count| count > 0)?;
        let messages = self.messages.into_iter().enumerate().map(|(index, message)| message.into_message(index));
        let variables = self.chat_template_kwargs.unwrap_or_default();
        let mut chat = Chat { messages: messages.collect::<Result<_, _>>()?, variables, ..Chat::default() };
        if let Some(effort) = self.reasoning_effort {
            chat.set_effort(&effort);
        }
        tools.add_to(chat)
    }
}

/// Answer a chat, with text or with calls of its tools.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatBody, responses(
    (status = 200, description = "The choices, or with `stream` an event for each token and then `[DONE]`", content(
        (Reply<ChatChoice> = "application/json"),
        (Reply<ChatChoice> = "text/event-stream"),
    )),
    Refusal,
))]
pub(crate) async fn chat(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Refusal> {
    Ok(answer(&service, body, false).await?)
}

pub(crate) async fn answer(service: &Service, body: Body, waits_for_room: bool) -> Result<Response, Error> {
    let ChatBody { own, tools, options, knobs } = ChatBody::read(&body)?;
    drop(body);
    let top = own.top_logprobs.unwrap_or(0);
    let logprobs = own.logprobs.unwrap_or(top > 0).then(|| LogprobWriter(service.validator.tokenizer.clone()));
    let chat = own.into_chat(tools)?;
    let (timing, has_tools) = (Timing::start(service, chat.characters()), !chat.tools.is_empty());

    let mut settings = options.settings(knobs, "messages", "top_logprobs", top)?;
    settings.customs.waits_for_room = waits_for_room;
    let mut generations =
        [service.generate_one(GenerationRequest { inputs: vec![Input::Chat(chat)], settings }).await?];
    let model = &service.name_for(options.model.as_deref());
    if options.streams() {
        let stamp = Stamp::new("chatcmpl", "chat.completion.chunk", model);
        let (streaming, mut chunker) =
            (Streaming { stamp, timing, usage: options.streams_usage() }, Chunker::new(logprobs, has_tools));
        return Ok(streaming.reply(generations.into(), move |_, _: &Generation, piece| chunker.chunk(piece)));
    }
    let stamp = Stamp::new("chatcmpl", "chat.completion", model);
    let outputs = generations[0].outputs().await?;
    let choices = outputs.iter().zip(0..).map(|(output, index)| ChatChoice::whole(index, output, logprobs.as_ref()));
    let reply = Reply { stamp, choices: choices.collect(), usage: Some(Usage::of(&generations)) };
    Ok((timing.headers(&generations), Json(reply)).into_response())
}
