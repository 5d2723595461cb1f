//! Answers a record as the API whose shape it has would.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::records::{Record, Records};
use super::reply::{Replies, Reply};
use super::request::Request;
use super::window::{Window, in_rounds};
use super::{Parameters, SageMaker};
use crate::api::openai::{self, Endpoint};
use crate::api::routing::{Models, Purpose};
use crate::api::tgi::{Answer, Call, pipeline};
use crate::error::{Error, refuse, require};
use crate::http::{Body, error_response};
use crate::service::Service;

pub(super) struct Invocation {
    pub(super) service: Service,
    pub(super) sagemaker: Arc<SageMaker>,
    /// The parameters for what a record leaves out.
    pub(super) parameters: Parameters,
    /// The same parameters without the task's, for records in OpenAI's shapes.
    pub(super) given: Parameters,
    /// With a window, records wait for a slot rather than being refused.
    window: Option<Arc<Window>>,
    /// What it takes to answer a record that names its own model. There is none if the call has named one.
    pub(super) routing: Option<(Models, Parameters)>,
}

enum Read {
    Now(Request),
    Later(Value),
}

impl Invocation {
    pub(super) fn new(service: Service, sagemaker: Arc<SageMaker>, own: &Parameters) -> Self {
        let given = sagemaker.layered(&Parameters::default(), own, &service);
        let parameters = sagemaker.layered(&sagemaker.pipeline.parameters, own, &service);
        Self { service, sagemaker, parameters, given, window: None, routing: None }
    }

    pub(super) fn queued(mut self, window: impl Into<Arc<Window>>) -> Self {
        self.service.waits_for_room = true;
        Self { window: Some(window.into()), ..self }
    }

    /// The `model` of a record in TGI's or OpenAI's shape. In any other record, that is a column like the rest.
    fn model_of(record: &Value) -> Option<&str> {
        let is_request = ["inputs", "messages", "prompt"].iter().any(|field| !record[field].is_null());
        record["model"].as_str().filter(|_| is_request)
    }

    /// The same call to the model that `record` names, if it names one.
    pub(super) async fn rerouted(&self, record: &Value) -> Result<Option<Self>, Error> {
        let Some((name, (models, own))) = Self::model_of(record).zip(self.routing.as_ref()) else { return Ok(None) };
        let rerouted = Self::new(models.route(Some(name), Purpose::Any).await?, self.sagemaker.clone(), own);
        Ok(Some(self.window.clone().into_iter().fold(rerouted, Self::queued)))
    }

    pub(super) fn is_queued(&self) -> bool {
        self.window.is_some()
    }

    pub(super) fn request(&self, record: Value) -> Result<Request, Error> {
        // The header decides, and a record that asks for another adapter must not be answered by the wrong one.
        let adapter =
            Self::model_of(&record).filter(|name| self.routing.is_none() && self.service.may_be_adapter(name));
        if let Some(name) = adapter.filter(|&name| self.service.adapter.as_deref() != Some(name)) {
            let reason = format!("is `{name:.200}`, and X-Amzn-SageMaker-Target-Model names another; give one");
            return Err(Error::invalid("model", reason));
        }
        Request::read(record, &self.service, &self.parameters, &self.given)
    }

    pub(super) fn records(self: Arc<Self>, records: Records) -> Replies {
        let (round, account) = (self.round(), self.service.account());
        let answer = move |Record { line, value, held }| {
            // A record for another model is read once that has been found.
            let (invocation, named) =
                (self.clone(), |record: &Value| Self::model_of(record).is_some() && self.routing.is_some());
            let read = value.and_then(|record| match named(&record) {
                true => Ok(Read::Later(record)),
                false => self.request(record).map(Read::Now),
            });
            let texts = match &read {
                Ok(Read::Now(request)) => request.texts(),
                Ok(Read::Later(record)) => record["inputs"].as_array().map_or(1, Vec::len),
                Err(_) => 1,
            };
            let reply = async move {
                let _held = held;
                Reply::or_failure(async { invocation.answer(read?).await }.await, line)
            };
            (texts, reply)
        };
        in_rounds(records.map(answer), round, account)
    }

    async fn answer(self: Arc<Self>, read: Read) -> Result<Reply, Error> {
        let (invocation, request) = match read {
            Read::Now(request) => (self, request),
            Read::Later(record) => {
                let own = Box::pin(self.rerouted(&record)).await?.map_or(self, Arc::new);
                (own.clone(), own.request(record)?)
            }
        };
        invocation.whole(request).await
    }

    /// The replies to a list in `inputs`.
    pub(super) fn items(self: Arc<Self>, list: Vec<Value>, parameters: Option<Parameters>) -> Replies {
        let (round, account, shared) = (self.round(), self.service.account(), Arc::new((self, parameters)));
        let answer = move |input| {
            let shared = shared.clone();
            (1, async move { Reply::or_failure(shared.0.item(input, shared.1.as_ref()).await, None) })
        };
        in_rounds(list.into_iter().map(answer), round, account)
    }

    pub(super) async fn whole(self: Arc<Self>, request: Request) -> Result<Reply, Error> {
        refuse("stream", request.streams().then_some(true), "false for a list, a file or a job")?;
        match request {
            Request::Text(input) => self.item(input, Some(&self.parameters)).await,
            Request::Inputs { inputs: Value::Array(list), parameters, .. } => {
                let most = self.service.validator.limits.prompts;
                let rule = format!("at most {most} texts in one record of many (--max-client-batch-size)");
                require("inputs", Some(list.len()), ..=most, rule)?;
                self.items(list, parameters).try_collect().await.map(Reply::List)
            }
            Request::Inputs { inputs, parameters, .. } => {
                let body = self.sagemaker.body(inputs, parameters.as_ref())?;
                drop(parameters);
                match self.in_turn(body).await? {
                    generated @ Reply::Generated(_) => Ok(Reply::List(vec![generated])),
                    encoded => Ok(encoded),
                }
            }
            Request::OpenAi { body, is_chat } => {
                let (body, _place) = self.enter(body).await?;
                let endpoint = if is_chat { Endpoint::Chat } else { Endpoint::Completions };
                Box::pin(openai::answer(&self.service, endpoint, body)).await.map(|(reply, _)| Reply::OpenAi(reply))
            }
        }
    }

    /// The API's own response: a stream, or OpenAI's reply with its errors.
    pub(super) async fn respond(self, request: Request) -> Result<Response, Error> {
        let body = match request {
            Request::OpenAi { body, is_chat } => {
                let reply = match is_chat {
                    true => openai::chat::answer(self.service, body).await.map(IntoResponse::into_response),
                    false => openai::completions::answer(self.service, body).await.map(IntoResponse::into_response),
                };
                return Ok(reply.unwrap_or_else(|error| error_response(error.status(), openai::ErrorBody::of(&error))));
            }
            Request::Inputs { inputs, parameters, .. } => self.sagemaker.body(inputs, parameters.as_ref()),
            Request::Text(input) => self.sagemaker.body(input, Some(&self.parameters)),
        };
        Call::read(&self.service, body?)?.like_pipeline().stream().await
    }

    /// What `input` would get in a list.
    async fn item(&self, input: Value, parameters: Option<&Parameters>) -> Result<Reply, Error> {
        let input = if self.service.task().generates() { input } else { Value::Array(vec![input]) };
        Ok(match self.in_turn(self.sagemaker.body(input, parameters)?).await? {
            Reply::Pooled(Answer::Labels(mut one)) => Reply::Pooled(Answer::Label(one.remove(0))),
            Reply::Pooled(Answer::Rankings(mut one)) => Reply::Pooled(Answer::Labels(one.remove(0))),
            Reply::Pooled(Answer::Embeddings(mut one)) => Reply::Pooled(Answer::Embedding(one.remove(0))),
            other => other,
        })
    }

    async fn in_turn(&self, body: Body) -> Result<Reply, Error> {
        let (body, _place) = self.enter(body).await?;
        // Boxed, so that a record that only waits takes little memory.
        if !self.service.task().generates() {
            return Ok(Reply::Pooled(Box::pin(pipeline(&self.service, body)).await?.0));
        }
        let (_, generated) = Box::pin(Call::read(&self.service, body)?.like_pipeline().whole()).await?;
        let named = |(name, value): (String, Value)| {
            (if name == "generated_text" { self.sagemaker.pipeline.field.into() } else { name }, value)
        };
        let Value::Object(mut fields) = json!(generated) else { return Err(Error::Incomplete) };
        // An endpoint answers as TGI does. A job's output is read later, when nobody can ask again with `details`.
        if self.sagemaker.job.is_running {
            fields.insert("finish_reason".into(), if generated.is_cut { "length" } else { "stop" }.into());
        }
        Ok(Reply::Generated(fields.into_iter().map(named).collect()))
    }

    async fn enter(&self, body: Body) -> Result<(Body, Option<impl Sized>), Error> {
        let Some(window) = &self.window else { return Ok((body, None)) };
        body.after(window.enter()).await.map(|(body, place)| (body, Some(place)))
    }

    fn round(&self) -> usize {
        self.window.as_ref().map_or(1, |window| window.round())
    }
}
