//! The one place where the name in a request becomes the `Service` that answers it.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use super::images;
use crate::adapters::{Adapters, STAND_INS};
use crate::budget::Account;
use crate::error::{Error, Rejection};
use crate::http::{Access, Body, TakesImages};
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
    Transcribe,
}

impl Purpose {
    /// How far down the route's preferences `task` comes. The route cannot use one that has no place.
    fn preference(self, task: &Task) -> Option<u8> {
        match (self, task) {
            (Self::Any, _) | (Self::Generate, Task::Generate) | (Self::Embed, Task::Embed(_)) => Some(0),
            (Self::Rerank, Task::Classify(classifier)) => Some(if classifier.labels.len() == 1 { 0 } else { 2 }),
            (Self::Classify, Task::Classify(classifier)) => Some(if classifier.labels.len() > 1 { 0 } else { 1 }),
            (Self::Transcribe, Task::Transcribe(_)) => Some(0),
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
        let base = self.base_of(name).await?;
        let model = base.map_or_else(|| self.find(name, purpose), Ok)?;
        self.serve(model, base.and(name)).await
    }

    /// For a request that chooses its adapter only after it has been routed, the service of a `base` that it may not
    /// use, if it may use one of its adapters. That service computes nothing without one.
    pub(crate) async fn route_to_adapters(&self, base: &ServedModel) -> Result<Option<Service>, Error> {
        let Some(adapters) = base.adapters().filter(|_| !self.may_use(base)) else { return Ok(None) };
        match adapters.names().await?.iter().any(|name| self.may_use_name(name)) {
            true => self.serve(base, None).await.map(Some),
            false => Ok(None),
        }
    }

    async fn serve(&self, model: &ServedModel, adapter: Option<&str>) -> Result<Service, Error> {
        note_model(model.label());
        let mut service = model.service()?;
        service.engine.call = self.call.clone();
        service.adapter = adapter.map(String::from);
        // Looking for an adapter may have waited, and the handler has yet to read its body.
        if let Some(account) = Account::current() {
            account.step_aside(account.held()).await;
        }
        Ok(service)
    }

    /// Routes by the `model` of a JSON body, or else by its `adapter_id`.
    pub(crate) async fn route_body(&self, body: &Body, purpose: Purpose) -> Result<Service, Error> {
        let adapter_id = body.get("adapter_id").as_str().or(body.get("parameters")["adapter_id"].as_str());
        let name = match body.get("model") {
            Value::String(name) => Some(name.as_str()),
            other if other.is_null() || self.answers_any_name() => None,
            _ => return Err(Error::invalid("model", "must be a string")),
        };
        // A key may be allowed an adapter and not its base.
        let is_meant = |base: &Arc<ServedModel>| {
            name.is_none_or(|name| STAND_INS.contains(&name) || base.names.iter().any(|it| it == name))
        };
        let name = if self.base_of(adapter_id).await?.is_some_and(is_meant) { adapter_id } else { name };
        let service = self.route(name, purpose).await?;
        if !service.reads_images() {
            body.check_text_beside(TakesImages(images::in_parts))?;
        }
        service.choosing(adapter_id)
    }

    /// What a readiness probe may ask about. An orchestrator has no key, and must not be shut out by a key's rights.
    /// Errors list names, so they have to come from `self`.
    pub(crate) fn for_probe(&self) -> Self {
        Self { rights: Rights::of_all(self.call.key()), ..self.clone() }
    }

    /// The models that the request may use, in the order in which they were given.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.registry.models().iter().filter(|model| self.may_use(model))
    }

    /// The models that have adapters, whether or not the request may use either.
    pub(crate) fn with_adapters(&self) -> impl Iterator<Item = (&Arc<ServedModel>, Adapters)> {
        self.registry.models().iter().filter_map(|model| Some((model, model.adapters()?)))
    }

    /// The first model that has an adapter of this `name`, if the request may use that. A model's own name comes first.
    pub(crate) async fn base_of(&self, name: Option<&str>) -> Result<Option<&Arc<ServedModel>>, Error> {
        let is_free = |name: &&str| !STAND_INS.contains(name) && self.registry.find(name).is_none();
        let Some(name) = name.filter(is_free).filter(|name| self.may_use_name(name)) else { return Ok(None) };
        for (model, adapters) in self.with_adapters() {
            if adapters.has(name).await? {
                return Ok(Some(model));
            }
        }
        Ok(None)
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
            Some(name) if !STAND_INS.contains(&name) && !self.answers_any_name() => None,
            _ => self.default_for(purpose),
        }
        .ok_or_else(|| self.unknown(name.unwrap_or_default()))
    }

    /// Fails if none of the models could ever serve the route, which is to do what is `wanted`.
    pub(crate) fn check_any_suits(&self, purpose: Purpose, wanted: &str) -> Result<(), Error> {
        let tasks: Option<Vec<_>> = self.registry.models().iter().map(|model| model.task()).collect();
        let unsuited = tasks.filter(|tasks| tasks.iter().all(|task| purpose.preference(task).is_none()));
        unsuited.map_or(Ok(()), |tasks| Err(tasks[0].mismatch(wanted)))
    }

    /// Makes the 404 for a `name` that nothing has. What the request may not use is not there for it.
    pub(crate) fn unknown(&self, name: &str) -> Error {
        if self.needs_key() {
            return Access::missing_key();
        }
        let (adapters, folders): (Vec<_>, Vec<_>) = self.with_adapters().map(|(_, it)| it.store.named()).unzip();
        let adapters = adapters.iter().flatten().filter(|name| self.may_use_name(name));
        let names = self.all().flat_map(|model| model.names.iter()).chain(adapters);
        let (names, has_folder) = (Vec::from_iter(names.map(|name| format!("`{name}`"))), folders.contains(&true));
        if names.is_empty() && has_folder {
            return Rejection::UnknownModel.because(format!("there is no model `{name:.200}`: see /v1/models"));
        }
        if names.is_empty() {
            return Rejection::UnknownModel.because("the API key may use none of this server's models");
        }
        let more = if names.len() > NAMES_SHOWN || has_folder { ", and more that /v1/models lists" } else { "" };
        let shown = names[..names.len().min(NAMES_SHOWN)].join(", ");
        Rejection::UnknownModel.because(format!("there is no model `{name:.200}`: this server has {shown}{more}"))
    }

    /// Clients that were written for another server send its models' names, and with one model and no adapter there is
    /// no doubt.
    fn answers_any_name(&self) -> bool {
        self.registry.models().len() == 1 && self.with_adapters().next().is_none()
    }

    /// The first of the models that suit the route best, or else the first of all, whose error says what it is for.
    fn default_for(&self, purpose: Purpose) -> Option<&Arc<ServedModel>> {
        // Another model must not answer in the place of one that has failed, so an unknown task suits every route.
        let preference = |model: &ServedModel| model.task().map_or(Some(0), |task| purpose.preference(&task));
        self.all().min_by_key(|model| preference(model).unwrap_or(u8::MAX))
    }
}
