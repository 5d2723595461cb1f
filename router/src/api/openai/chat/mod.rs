//! `/v1/chat/completions`.

mod message;
mod reply;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::message::ChatMessage;
use self::reply::{ChatChoice, ChunkEncoder};
use self::tools::ToolOptions;
use super::options::{self, Options};
use super::reply::{ChunkHeader, Reply, Streaming, Usage};
use crate::chat::Chat;
use crate::error::{Error, require};
use crate::http::{Answered, Body, Timing};
use crate::service::{Generation, GenerationRequest, Input, SamplingParams, Service};

const OWN_FIELDS: &[&str] = &["add_generation_prompt", "continue_final_message", "documents", "tools", "top_logprobs"];

#[derive(Deserialize, ToSchema)]
pub(crate) struct ChatBody {
    #[serde(flatten)]
    own: ChatOptions,
    #[serde(flatten)]
    tools: ToolOptions,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    params: SamplingParams,
}

#[derive(Deserialize, ToSchema)]
struct ChatOptions {
    /// A last message from the assistant is continued, unless one of the next two fields is given.
    messages: Vec<ChatMessage>,
    /// Whether the template begins a new turn for the assistant.
    add_generation_prompt: Option<bool>,
    /// Whether the model goes on with the last message, whatever its role.
    continue_final_message: Option<bool>,
    /// A variable for the chat template.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Value>>,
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
        let params = body.params(&[options::OWN_FIELDS, OWN_FIELDS].concat())?;
        Ok(Self { own: body.parse()?, tools: body.parse()?, options: body.parse()?, params })
    }

    /// All that decides the prompt's tokens: the chat, and `add_special_tokens`.
    pub(crate) fn into_prompt(self) -> Result<(Chat, Option<bool>), Error> {
        Ok((self.own.into_chat(self.tools)?, self.params.add_special_tokens))
    }
}

impl ChatOptions {
    fn into_chat(self, tools: ToolOptions) -> Result<Chat, Error> {
        if let Some(other) = self.modalities.iter().flatten().find(|modality| *modality != "text") {
            return Err(Error::invalid("modalities", format!("can only be text. Given: {other:?}")));
        }
        require("messages", Some(self.messages.len()), "at least 1 message", |count| count > 0)?;
        let messages = self.messages.into_iter().enumerate().map(|(index, message)| message.into_message(index));
        if self.continue_final_message == Some(true) && self.add_generation_prompt == Some(true) {
            return Err(Error::invalid("continue_final_message", "cannot be combined with `add_generation_prompt`"));
        }
        let continues = self.continue_final_message.or(self.add_generation_prompt.map(|_| false));
        let mut variables = Map::from_iter(self.documents.map(|documents| ("documents".into(), documents.into())));
        variables.extend(self.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let mut chat = Chat { messages: messages.collect::<Result<_, _>>()?, continues, variables, ..Chat::default() };
        if continues == Some(true) && chat.messages.last().is_some_and(|last| !last.tool_calls.is_empty()) {
            return Err(Error::invalid("continue_final_message", "cannot continue a message that has `tool_calls`"));
        }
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
))]
pub(crate) async fn chat(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Error> {
    Ok(answer(&service, body, false).await?.into_response())
}

pub(crate) async fn answer(
    service: &Service,
    body: Body,
    waits_for_room: bool,
) -> Result<Answered<Reply<ChatChoice>>, Error> {
    let ChatBody { own, tools, options, params } = ChatBody::read(&body)?;
    drop(body);
    let top = own.top_logprobs.unwrap_or(0);
    let top = own.logprobs.unwrap_or(top > 0).then_some(top);
    let logprobs = top.map(|top| options.logprob_writer(service, top));
    let chat = own.into_chat(tools)?;
    let (timing, has_tools) = (Timing::start(service, chat.characters()), !chat.tools.is_empty());

    let mut settings = options.settings(params, "messages", "top_logprobs", top)?;
    settings.rules.waits_for_room = waits_for_room;
    let mut generations =
        [service.generate_one(GenerationRequest { inputs: vec![Input::Chat(chat)], settings }).await?];
    let model = &service.name_for(options.model.as_deref());
    if options.streams() {
        let header = ChunkHeader::new("chatcmpl", "chat.completion.chunk", model);
        let (streaming, mut encoder) =
            (Streaming { header, timing, usage: options.streams_usage() }, ChunkEncoder::new(logprobs, has_tools));
        return Ok(Answered::Stream(
            streaming.reply(generations.into(), move |_, _: &Generation, delta| encoder.chunk(delta)),
        ));
    }
    let header = ChunkHeader::new("chatcmpl", "chat.completion", model);
    let outputs = generations[0].outputs().await?;
    let choices = outputs.iter().zip(0..).map(|(output, index)| ChatChoice::whole(index, output, logprobs.as_ref()));
    let reply = Reply { header, choices: choices.collect(), usage: Some(Usage::of(&generations)) };
    Ok(Answered::Whole(timing.headers(&generations), reply))
}
