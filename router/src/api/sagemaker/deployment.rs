//! What the container was started with, and how that shapes each record.

use serde_json::{Map, Value};

use super::{BatchJob, Parameters, Pipeline};
use crate::error::Error;
use crate::http::Body;
use crate::service::Service;

#[derive(Default)]
pub struct SageMaker {
    pub job: BatchJob,
    pub pipeline: Pipeline,
    /// The parameters for what a record and its call leave out.
    pub parameters: Parameters,
}

impl SageMaker {
    /// Puts the server's parameters over those that are `under` them, and a call's `own` over both.
    pub(super) fn layered(&self, under: &Parameters, own: &Parameters, service: &Service) -> Parameters {
        let mut parameters = Parameters::default();
        for Parameters(layer) in [under, &self.parameters, own] {
            parameters.overlay(layer.clone(), service.has_encoder());
        }
        parameters
    }

    /// Builds the body that TGI's routes and `/predict` take, with the task's prefix.
    pub(super) fn body(&self, mut inputs: Value, parameters: Option<&Parameters>) -> Result<Body, Error> {
        parameters.map_or(Ok(()), Parameters::check)?;
        if let Value::String(text) = &mut inputs
            && !text.is_empty()
        {
            text.insert_str(0, &self.pipeline.prefix);
        }
        let parameters = parameters.map(|it| ("parameters".to_owned(), it.0.clone().into()));
        Ok(Map::from_iter([("inputs".to_owned(), inputs)].into_iter().chain(parameters)).into())
    }
}
