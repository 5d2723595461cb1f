//! The one place where the name in a request becomes the `Service` that answers it.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use crate::error::{Error, Rejection};
use crate::http::{Access, Body};
use crate::keys::{Call, Rights};
use crate::registry::{Registry, ServedModel};
use crate::service::{Service, Task};
use crate::telemetry::note_model;

/// An error lists this many names at most.
const NAMES_SHOWN: usize = 64;

/// What a route does, which decides the model of a request that names none.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Any,
    Generate,
    Embed,
    Classify,
    Rerank,
}

impl Purpose {
    /// How far down the route's preferences `task` comes. The route cannot use one that has no place.
    fn preference(self, task: &Task) -> Option<u8> {
        match (self, task) {
            (Self::Any, _) | (Self::Generate, Task::Generate) | (Self::Embed, Task::Embed(_)) => Some(0),
            (Self::Rerank, Task::Classify(classifier)) => Some(if classifier.labels.len() == 1 { 0 } else { 2 }),
            (Self::Classify, Task::Classify(classifier)) => Some(if classifier.labels.len() > 1 { 0 } else { 1 }),
            (Self::Rerank, Task::Embed(_)) => Some(1),
            (Self::Classify, Task::Embed(_)) => Some(2),
            _ => None,
        }
    }
}

/// The server's models, as one request may see them. A handler takes it as an argument.
#[derive(Clone)]
pub(crate) struct Models {
    registry: Registry,
    /// All that the request generates or embeds gets one request's share.
    call: Call,
    rights: Rights,
}

impl FromRequestParts<Registry> for Models {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, registry: &Registry) -> Result<Self, Infallible> {
        let access = parts.extensions.get::<Arc<Access>>().expect("every route has the access rules");
        // A route that needs no key has no call yet.
        let call = parts.extensions.get().cloned().unwrap_or_else(|| Call::new(access.key(&parts.headers)));
        let rights = call.key().map_or_else(|| access.keys.common_rights(), |key| Rights::of_all([key]));
        Ok(Self { registry: registry.clone(), call, rights })
    }
}

/// The `?model=NAME` of a route that has no body.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ModelQuery {
    /// One of the names that /v1/models lists.
    pub(crate) model: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for ModelQuery {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Error> {
        Query::try_from_uri(&parts.uri).map(|Query(query)| query).map_err(|error| Error::malformed(error.body_text()))
    }
}

impl Models {
    /// The service for a request that gives this `name`, or none. Each request gets a clone of its own.
    pub(crate) async fn route(&self, name: Option<&str>, purpose: Purpose) -> Result<Service, Error> {
        let model = self.find(name, purpose)?;
        note_model(model.label());
        let mut service = model.service()?;
        service.engine.call = self.call.clone();
        Ok(service)
    }

    /// Routes by the `model` of a JSON body.
    pub(crate) async fn route_body(&self, body: &Body, purpose: Purpose) -> Result<Service, Error> {
        match body.get("model") {
            Value::String(name) => self.route(Some(name), purpose).await,
            other if other.is_null() || self.answers_any_name() => self.route(None, purpose).await,
            _ => Err(Error::invalid("model", "must be a string")),
        }
    }

    /// The models that the request may use, in the order in which they were given.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.registry.models().iter().filter(|model| self.may_use(model))
    }

    pub(crate) fn may_use(&self, model: &ServedModel) -> bool {
        self.rights.allow(model.names.iter().map(String::as_str))
    }

    /// Whether the request may use an adapter of this name, or know of a model that is not served.
    pub(crate) fn may_use_name(&self, name: &str) -> bool {
        self.rights.allow([name])
    }

    /// Whether it may see nothing for want of a key.
    pub(crate) fn needs_key(&self) -> bool {
        self.call.key().is_none() && self.all().next().is_none()
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The model that [`Models::route`] would choose, whether or not it can serve.
    pub(crate) fn find(&self, name: Option<&str>, purpose: Purpose) -> Result<&Arc<ServedModel>, Error> {
        if let Some(model) = name.and_then(|name| self.registry.find(name)).filter(|model| self.may_use(model)) {
            return Ok(model);
        }
        match name {
            // TGI's and Hugging Face's clients send these where their caller has named no model.
            None | Some("" | "tgi" | "dummy") => self.default_for(purpose),
            Some(_) if self.answers_any_name() => self.default_for(purpose),
            Some(_) => None,
        }
        .ok_or_else(|| self.unknown(name.unwrap_or_default()))
    }

    /// Makes the 404 for a `name` that nothing has. What the request may not use is not there for it.
    pub(crate) fn unknown(&self, name: &str) -> Error {
        if self.needs_key() {
            return Access::missing_key();
        }
        let names: Vec<_> = self.all().flat_map(|model| model.names.iter()).map(|name| format!("`{name}`")).collect();
        if names.is_empty() {
            return Rejection::UnknownModel.because("the API key may use none of this server's models");
        }
        let more = if names.len() > NAMES_SHOWN { ", and more that /v1/models lists" } else { "" };
        let shown = names[..names.len().min(NAMES_SHOWN)].join(", ");
        Rejection::UnknownModel.because(format!("there is no model `{name:.200}`: this server has {shown}{more}"))
    }

    /// Clients that were written for another server send its models' names, and with one model there is no doubt.
    fn answers_any_name(&self) -> bool {
        self.registry.models().len() == 1
    }

    /// The first of the models that suit the route best, or else the first of all, whose error says what it is for.
    fn default_for(&self, purpose: Purpose) -> Option<&Arc<ServedModel>> {
        // Another model must not answer in the place of one that has failed, so an unknown task suits every route.
        let preference = |model: &ServedModel| model.task().map_or(Some(0), |task| purpose.preference(&task));
        self.all().min_by_key(|model| preference(model).unwrap_or(u8::MAX))
    }
}
