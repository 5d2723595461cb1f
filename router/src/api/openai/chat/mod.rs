//! `/v1/chat/completions`.

mod message;
mod reply;
mod tools;

use axum::Json;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use self::message::ChatMessage;
use self::reply::{ChatChoice, ChoiceWriter};
use self::tools::ToolOptions;
use super::options::{self, Options};
use super::reply::{ChunkHeader, Reply, Usage, stream_reply};
use crate::api::billing;
use crate::api::routing::{Models, Purpose};
use crate::api::tokenize::{ChatTokens, placed};
use crate::chat::Chat;
use crate::error::{Error, require};
use crate::http::{Answered, Body, Timing};
use crate::service::{Input, SamplingParams, Service};

const OWN_FIELDS: &[&str] = &["add_generation_prompt", "continue_final_message", "documents", "tools", "top_logprobs"];

#[derive(Deserialize, ToSchema)]
struct ChatBody {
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
    chat_template_kwargs: Option<Map<String, Value>>,
    /// A variable for the chat template. It also sets `enable_thinking`, which `none` turns off.
    reasoning_effort: Option<String>,
    /// Only `text`.
    modalities: Option<Vec<String>>,
    #[schema(ignore)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

impl ChatBody {
    fn read(body: &Body) -> Result<Self, Error> {
        let params = body.params(&[options::OWN_FIELDS, OWN_FIELDS].concat())?;
        Ok(Self { own: body.parse()?, tools: body.parse()?, options: body.parse()?, params })
    }
}

impl ChatOptions {
    fn into_chat(self, service: &Service, tools: ToolOptions) -> Result<Chat, Error> {
        if let Some(other) = self.modalities.iter().flatten().find(|modality| *modality != "text") {
            return Err(Error::invalid("modalities", format!("can only be text. Given: {other:?}")));
        }
        require("messages", Some(self.messages.len()), 1.., "at least 1 message")?;
        let messages = self.messages.into_iter().enumerate().map(|(index, message)| message.into_message(index));
        if self.continue_final_message == Some(true) && self.add_generation_prompt == Some(true) {
            return Err(Error::invalid("continue_final_message", "cannot be combined with `add_generation_prompt`"));
        }
        let is_closed = self.add_generation_prompt.is_some() || service.follows_vllm;
        let continues = self.continue_final_message.or(is_closed.then_some(false));
        let mut variables = Map::from_iter(self.documents.map(|documents| ("documents".into(), documents.into())));
        variables.extend(self.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        let mut chat = Chat { messages: messages.collect::<Result<_, _>>()?, continues, variables, ..Chat::default() };
        if continues == Some(true) && chat.messages.last().is_some_and(|last| !last.tool_calls.is_empty()) {
            return Err(Error::invalid("continue_final_message", "cannot continue a message that has `tool_calls`"));
        }
        if self.mm_processor_kwargs.is_some_and(|it| !it.is_empty()) && chat.images().next().is_some() {
            return Err(Error::invalid(
                "mm_processor_kwargs",
                "is set for the whole server, with --mm-processor-kwargs",
            ));
        }
        billing::drop_line(&mut chat.messages);
        chat.set_effort(self.reasoning_effort.as_deref());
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
pub(crate) async fn chat(models: Models, body: Body) -> Result<Answered<Reply<ChatChoice>>, Error> {
    answer(models.route_body(&body, Purpose::Generate).await?, body).await
}

pub(crate) async fn answer(service: Service, body: Body) -> Result<Answered<Reply<ChatChoice>>, Error> {
    let ChatBody { own, tools, options, params } = ChatBody::read(&body)?;
    drop(body);
    let top = own.top_logprobs.unwrap_or(0);
    let top = own.logprobs.unwrap_or(top > 0).then_some(top);
    let logprobs = top.map(|top| options.logprob_writer(&service, top));
    let (chat, extras) = (own.into_chat(&service, tools)?, options.extras_writer(&service, &params)?);
    let timing = Timing::start(&service, chat.characters());
    let mut writer = ChoiceWriter::new(logprobs, extras, !chat.tools.is_empty());

    let mut settings = options.settings(params, "messages", "top_logprobs", top)?;
    settings.rules.clips_any_length = true;
    let mut generations = service.generate(vec![Input::Chat(chat)], settings).await?;
    let model = &service.name_for(options.model.as_deref());
    if options.streams() {
        let header = ChunkHeader::new("chatcmpl", "chat.completion.chunk", model);
        let usage = options.streams_usage();
        return Ok(stream_reply(header, &timing, usage, generations, move |_, it, delta| writer.chunk(it, delta)));
    }
    let header = ChunkHeader::new("chatcmpl", "chat.completion", model);
    let outputs = generations[0].outputs().await?;
    let choices = outputs.iter().zip(0..).map(|(output, index)| writer.whole(index, &generations[0], output));
    let prompt = writer.extras.of_prompt(&generations[0]);
    let reply = Reply { header, choices: choices.collect(), usage: Some(Usage::of(&generations)), prompt };
    Ok(Answered::Whole(timing.headers(&generations), reply))
}

/// The chat in the body of a chat completion.
pub(super) fn read_chat(service: &Service, body: &Body) -> Result<Chat, Error> {
    let ChatBody { own, tools, .. } = ChatBody::read(body)?;
    own.into_chat(service, tools)
}

/// Write a chat out with the model's template, and tokenize it.
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatBody, responses(
    (status = 200, description = "The prompt and its tokens", body = ChatTokens),
))]
pub(crate) async fn chat_tokenize(models: Models, body: Body) -> Result<Json<ChatTokens>, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    let ChatBody { own, tools, params, .. } = ChatBody::read(&body)?;
    drop(body);
    let tokenized =
        service.tokenize(Input::Chat(own.into_chat(&service, tools)?), "messages", params.add_special_tokens).await?;
    Ok(Json(ChatTokens { tokenize_response: placed(&tokenized), templated_text: tokenized.text }))
}
