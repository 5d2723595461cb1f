//! From a record to its answer, through the dialect whose shape it has.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::records::{Record, Records};
use super::window::Window;
use super::{Parameters, SageMaker};
use crate::encoding::{Answer, pipeline};
use crate::error::{Error, require};
use crate::http::Body;
use crate::tgi::{Call, ErrorBody, GenerateBody, gather_parameters};
use crate::{Service, openai};

const KEYS_SHOWN: usize = 12;

/// An error in it ends the call.
pub(super) type Replies = BoxStream<'static, Result<Reply, Error>>;

pub(super) struct Invocation {
    pub(super) service: Arc<Service>,
    pub(super) sagemaker: Arc<SageMaker>,
    /// For what a record leaves out.
    pub(super) parameters: Parameters,
    /// With one, records wait for room.
    window: Option<Window>,
}

pub(super) enum Request {
    Text(Value),
    Inputs { inputs: Value, parameters: Option<Parameters>, streams: bool },
    OpenAi { body: Body, is_chat: bool },
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Reply {
    /// An object whose first value is the text.
    Generated(Map<String, Value>),
    Encoded(Answer),
    OpenAi(Value),
    List(Vec<Reply>),
    Failure(ErrorBody),
}

impl Request {
    pub(super) fn streams(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Inputs { streams, .. } => *streams,
            Self::OpenAi { body, .. } => body.first_on(&["stream"]).is_some(),
        }
    }

    pub(super) fn is_openai(&self) -> bool {
        matches!(self, Self::OpenAi { .. })
    }
}

impl Reply {
    /// A record's own fault becomes its reply. The server's going away fails the call, so that it is made again.
    pub(super) fn or_failure(reply: Result<Self, Error>, line: Option<u64>) -> Result<Self, Error> {
        reply.or_else(|error| {
            if matches!(error, Error::Incomplete | Error::Unavailable(_)) {
                return Err(error);
            }
            let mut failure = ErrorBody::of(&error);
            failure.error.insert_str(0, &line.map(|line| format!("line {line}: ")).unwrap_or_default());
            Ok(Self::Failure(failure))
        })
    }
}

impl Invocation {
    pub(super) fn new(
        service: Arc<Service>,
        sagemaker: Arc<SageMaker>,
        own: Parameters,
        window: Option<Window>,
    ) -> Self {
        let mut parameters = Parameters::default();
        for layer in [sagemaker.pipeline.parameters.clone(), sagemaker.parameters.0.clone(), own.0] {
            parameters.overlay(layer, service.has_encoder());
        }
        Self { service, sagemaker, parameters, window }
    }

    pub(super) fn queued(self, window: Window) -> Self {
        Self { window: Some(window), ..self }
    }

    pub(super) fn is_queued(&self) -> bool {
        self.window.is_some()
    }

    /// The first shape that fits, as in TGI.
    pub(super) fn read(&self, record: Value) -> Result<Request, Error> {
        let Value::Object(mut fields) = record else { return Ok(Request::Text(record)) };
        let has = |name: &&str| fields.get(*name).is_some_and(|value| !value.is_null());
        let key = self.service.input_key.as_deref();
        let Some(field) = ["inputs"].into_iter().chain(key).find(has) else {
            return match ["messages", "prompt"].into_iter().find(has) {
                Some(field) => Ok(Request::OpenAi { is_chat: field == "messages", body: fields.into() }),
                None => Err(lacks(key, &fields)),
            };
        };
        let inputs = fields.remove(field).unwrap_or_default();
        if inputs.is_number() || inputs.is_boolean() || inputs == json!([]) {
            return Err(Error::invalid(field, "must be a text, or a list of texts"));
        }
        if !self.service.task().generates() {
            gather_parameters(&mut fields);
        }
        let body = Body::from(fields);
        let (own, mut parameters) = (body.section("parameters")?.map(Body::into_fields), self.parameters.clone());
        // Only TGI's own shape draws for want of `parameters`.
        let has_any = own.is_some() || !parameters.0.is_empty() || field != "inputs";
        parameters.overlay(own.unwrap_or_default(), self.service.has_encoder());
        let streams = body.first_on(&["stream"]).is_some() && self.service.task().generates();
        Ok(Request::Inputs { inputs, parameters: has_any.then_some(parameters), streams })
    }

    pub(super) fn records(self: Arc<Self>, records: Records) -> Replies {
        let reach = self.reach();
        let answer = move |Record { line, value }| {
            let (request, invocation) = (value.and_then(|record| self.read(record)), self.clone());
            async move {
                // A run of bad records would otherwise never let another task have the thread.
                tokio::task::consume_budget().await;
                Reply::or_failure(async { invocation.whole(request?).await }.await, line)
            }
        };
        stream::iter(records).map(answer).buffered(reach).boxed()
    }

    /// For a list in `inputs`.
    pub(super) fn items(self: Arc<Self>, list: Vec<Value>, parameters: Option<Parameters>) -> Replies {
        let (reach, shared) = (self.reach(), Arc::new((self, parameters)));
        let answer = move |input| {
            let shared = shared.clone();
            async move { Reply::or_failure(shared.0.item(input, shared.1.as_ref()).await, None) }
        };
        stream::iter(list).map(answer).buffered(reach).boxed()
    }

    pub(super) async fn whole(self: Arc<Self>, request: Request) -> Result<Reply, Error> {
        require("stream", Some(request.streams()), "false for a list, a file or a job", |streams| !streams)?;
        match request {
            Request::Text(input) => self.item(input, Some(&self.parameters)).await,
            Request::Inputs { inputs: Value::Array(list), parameters, .. } => {
                let most = self.service.validator.limits.prompts;
                let rule = format!("at most {most} texts in one record of many (--max-client-batch-size)");
                require("inputs", Some(list.len()), rule, |count| count <= most)?;
                self.items(list, parameters).try_collect().await.map(Reply::List)
            }
            Request::Inputs { inputs, parameters, .. } => match self.in_turn(inputs, parameters.as_ref()).await? {
                generated @ Reply::Generated(_) => Ok(Reply::List(vec![generated])),
                encoded => Ok(encoded),
            },
            Request::OpenAi { body, is_chat } => {
                let _place = self.enter().await;
                let reply = Box::pin(self.openai(body, is_chat)).await?.into_body();
                let bytes = axum::body::to_bytes(reply, usize::MAX).await.or(Err(Error::Incomplete))?;
                serde_json::from_slice(&bytes).map(Reply::OpenAi).or(Err(Error::Incomplete))
            }
        }
    }

    /// The dialect's own reply: a stream, or OpenAI's with its errors.
    pub(super) async fn respond(self, request: Request) -> Result<Response, Error> {
        match request {
            Request::OpenAi { body, is_chat } => {
                Ok(self.openai(body, is_chat).await.map_err(openai::Refusal).into_response())
            }
            Request::Inputs { inputs, parameters, .. } => self.call(inputs, parameters.as_ref())?.stream().await,
            Request::Text(input) => self.call(input, Some(&self.parameters))?.stream().await,
        }
    }

    /// What `input` would get in a list.
    async fn item(&self, input: Value, parameters: Option<&Parameters>) -> Result<Reply, Error> {
        let input = if self.service.task().generates() { input } else { Value::Array(vec![input]) };
        Ok(match self.in_turn(input, parameters).await? {
            Reply::Encoded(Answer::Labels(mut one)) => Reply::Encoded(Answer::Label(one.remove(0))),
            Reply::Encoded(Answer::Rankings(mut one)) => Reply::Encoded(Answer::Labels(one.remove(0))),
            Reply::Encoded(Answer::Embeddings(mut one)) => Reply::Encoded(Answer::Embedding(one.remove(0))),
            other => other,
        })
    }

    async fn in_turn(&self, inputs: Value, parameters: Option<&Parameters>) -> Result<Reply, Error> {
        let _place = self.enter().await;
        // Boxed, so that a record that only waits takes little memory.
        if !self.service.task().generates() {
            let answer = Box::pin(pipeline(&self.service, body(inputs, parameters), self.is_queued()));
            return answer.await.map(Reply::Encoded);
        }
        let (_, generated) = Box::pin(self.call(inputs, parameters)?.whole()).await?;
        let named = |(name, value): (String, Value)| {
            (if name == "generated_text" { self.sagemaker.pipeline.field.into() } else { name }, value)
        };
        let Value::Object(fields) = json!(generated) else { return Err(Error::Incomplete) };
        Ok(Reply::Generated(fields.into_iter().map(named).collect()))
    }

    fn call(&self, mut inputs: Value, parameters: Option<&Parameters>) -> Result<Call<'_>, Error> {
        if let Value::String(text) = &mut inputs
            && !text.is_empty()
        {
            text.insert_str(0, &self.sagemaker.pipeline.prefix);
        }
        let body = GenerateBody::read(body(inputs, parameters), &self.service)?;
        Ok(Call::new(&self.service, body).like_pipeline().waiting(self.is_queued()))
    }

    async fn openai(&self, body: Body, is_chat: bool) -> Result<Response, Error> {
        match is_chat {
            true => openai::chat::answer(&self.service, body, self.is_queued()).await,
            false => openai::completions::answer(&self.service, body, self.is_queued()).await,
        }
    }

    async fn enter(&self) -> Option<impl Sized> {
        Some(self.window.as_ref()?.enter().await)
    }

    fn reach(&self) -> usize {
        self.window.as_ref().map_or(1, Window::reach)
    }
}

fn body(inputs: Value, parameters: Option<&Parameters>) -> Body {
    let parameters = parameters.map(|it| ("parameters".to_owned(), it.0.clone().into()));
    Map::from_iter([("inputs".to_owned(), inputs)].into_iter().chain(parameters)).into()
}

fn lacks(key: Option<&str>, fields: &Map<String, Value>) -> Error {
    let shown =
        |(name, value): (&String, &Value)| format!("`{name:.40}`{}", if value.is_null() { " (null)" } else { "" });
    let found: Vec<_> = fields.iter().take(KEYS_SHOWN).map(shown).collect();
    let found = if found.is_empty() { "no keys".into() } else { found.join(", ") };
    let reason =
        format!("is required; --input-key (INPUT_KEY) names the key that has the text. The record has {found}");
    Error::invalid(key.unwrap_or("inputs"), reason)
}
