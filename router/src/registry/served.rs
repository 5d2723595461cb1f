//! One model of the registry.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::error::Error;
use crate::service::Service;

pub struct ServedModel {
    /// What it is loaded from.
    pub id: String,
    /// What requests call it. There is at least one.
    pub names: Arc<[String]>,
    service: RwLock<Result<Service, Error>>,
}

impl ServedModel {
    pub fn new(service: Service) -> Arc<Self> {
        let (id, names) = (service.identity.model_id.clone(), service.names.clone());
        Arc::new(Self { id, names, service: RwLock::new(Ok(service)) })
    }

    /// The name that stands for it in messages and metrics.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// A clone of its service, or the reason that it has none. This loads nothing.
    pub fn service(&self) -> Result<Service, Error> {
        self.service.read().clone()
    }

    pub(crate) fn unready_reason(&self) -> Option<&'static str> {
        self.service.read().as_ref().map_or(Some("the model has failed"), |service| service.engine.unready_reason())
    }
}
