//! One model of the registry, and what state it is in. The launcher says when that changes.

use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, gauge};
use parking_lot::RwLock;
use serde::Serialize;
use utoipa::ToSchema;

use crate::adapters::Adapters;
use crate::error::Error;
use crate::service::{Service, Task};
use crate::telemetry::ModelLabel;

/// Only a model that has failed refuses requests. They wait for one that is not loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ModelStatus)]
pub enum Status {
    Loaded,
    Restarting,
    Loading,
    Unloaded,
    Failed,
}

pub struct ServedModel {
    /// What it is loaded from.
    pub id: String,
    /// What requests call it. There is at least one.
    pub names: Arc<[String]>,
    state: RwLock<State>,
}

struct State {
    /// The latest that it has had.
    service: Option<Service>,
    task: Option<Arc<Task>>,
    status: Status,
    /// How often its waiting requests have been turned away, and the last reason.
    turned_away: (u64, String),
    /// Why requests are refused.
    refusal: Option<String>,
    is_draining: bool,
}

impl ServedModel {
    /// A model that is loaded.
    pub fn new(service: Service) -> Arc<Self> {
        let model = Self::named(&service.identity.model_id, service.names.to_vec());
        model.publish(service, Status::Loaded);
        model
    }

    /// A model that has no service yet.
    pub fn named(id: &str, names: Vec<String>) -> Arc<Self> {
        let state = State {
            service: None,
            task: None,
            turned_away: Default::default(),
            status: Status::Loading,
            refusal: None,
            is_draining: false,
        };
        Arc::new(Self { id: id.into(), names: names.into(), state: RwLock::new(state) })
    }

    /// The name that stands for it in messages and metrics.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    pub fn label(&self) -> ModelLabel {
        ModelLabel::new(self.name())
    }

    /// A clone of its service, or the reason that it has none. This loads nothing.
    pub fn service(&self) -> Result<Service, Error> {
        let state = self.state.read();
        let unavailable = || self.unavailable(state.refusal.as_deref().unwrap_or("is starting"));
        state.service.as_ref().filter(|_| state.refusal.is_none()).cloned().ok_or_else(unavailable)
    }

    fn unavailable(&self, refusal: &str) -> Error {
        Error::Unavailable(format!("the model `{}` {refusal}", self.name()))
    }

    /// It is unknown until the model's files have been read.
    pub(crate) fn task(&self) -> Option<Arc<Task>> {
        self.state.read().task.clone()
    }

    /// Notes what its files say that it is for, so that it takes no other route's requests even if it never loads.
    pub fn note_task(&self, task: Task) {
        self.state.write().task = Some(Arc::new(task));
    }

    /// They too are unknown until then.
    pub(crate) fn adapters(&self) -> Option<Adapters> {
        self.state.read().service.as_ref()?.adapters.clone()
    }

    pub(crate) fn status(&self) -> Status {
        let State { service, status, .. } = &*self.state.read();
        let has_shards = service.as_ref().is_some_and(|service| service.engine.has_shards());
        if *status == Status::Loaded && !has_shards { Status::Restarting } else { *status }
    }

    /// Why a new request had better go to another server.
    pub(crate) fn unready_reason(&self) -> Option<String> {
        if self.state.read().is_draining {
            return Some("the server is stopping".into());
        }
        let restarts = (self.status() == Status::Restarting).then(|| "the model's processes are restarting".into());
        self.service().err().map(|error| error.to_string()).or(restarts)
    }

    /// Waits until the model is loaded, as a request to it would.
    pub(crate) async fn load(&self) -> Result<(), Error> {
        let before = self.state.read().turned_away.0;
        let _wanted = self.service()?.engine.activity.open();
        while self.service().map(|_| self.status())? != Status::Loaded {
            let (times, reason) = self.state.read().turned_away.clone();
            if times > before {
                return Err(Error::Unavailable(reason));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Sends new requests to this `service`.
    pub fn publish(&self, service: Service, status: Status) {
        let mut state = self.state.write();
        (state.task, state.service, state.refusal) = (Some(service.task.clone()), Some(service), None);
        self.set(&mut state, status);
    }

    pub fn note(&self, status: Status) {
        self.set(&mut self.state.write(), status);
    }

    /// Fails the requests that wait for it to load. The next one may try again.
    pub fn turn_away(&self, reason: &str) {
        let mut state = self.state.write();
        state.turned_away = (state.turned_away.0 + 1, reason.into());
        state.service.iter().for_each(|service| service.engine.fail_open(reason));
        self.set(&mut state, Status::Unloaded);
    }

    /// Fails the model's requests, open and new, until another service is published. `refusal` goes on from its name.
    pub fn withdraw(&self, status: Status, refusal: &str) {
        let mut state = self.state.write();
        state.refusal = Some(refusal.into());
        state.service.iter().for_each(|it| _ = it.engine.abort_all(&self.unavailable(refusal).to_string()));
        self.set(&mut state, status);
    }

    pub(super) fn drain(&self) {
        self.state.write().is_draining = true;
    }

    fn set(&self, state: &mut State, status: Status) {
        state.status = status;
        let _model = self.label().enter();
        gauge!("penstock_model_loaded").set(u8::from(status == Status::Loaded));
        gauge!("penstock_model_failed").set(u8::from(status == Status::Failed));
        counter!("penstock_model_loads").increment((status == Status::Loaded).into());
    }
}
