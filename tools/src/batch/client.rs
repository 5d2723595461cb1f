//! The batch job's calls to the typed core. Each waits for a slot where a request over HTTP would get 429.

use std::sync::atomic::{AtomicUsize, Ordering};

use penstock_protocol::LoadError;
use penstock_router::api::openai::{self, Endpoint};
use penstock_router::service::{
    Error, Generation, Pooled, PoolingOptions, PoolingText, Service, Settings, Task, Truncation,
};
use serde_json::{Map, Value};

pub struct Client {
    pub service: Service,
    /// How many inputs of a classifier or an embedding model were truncated.
    pub truncated_inputs: AtomicUsize,
}

impl Client {
    /// Validates the request and queues it. Dropping the generation cancels it.
    pub async fn start(&self, text: String, settings: Settings) -> Result<Generation, Error> {
        self.service.generate_one(self.service.with_markdown_images(&text, "inputs"), settings).await
    }

    /// A classifier's score for each label, or an embedding model's vector.
    pub async fn pool(&self, text: PoolingText, truncates: bool) -> Result<Vec<f32>, Error> {
        let truncation = Truncation::asked(truncates.then_some(true));
        let options = |field| PoolingOptions { truncation, ..PoolingOptions::new(field) };
        let Pooled { mut vectors, truncated, .. } = match self.service.task() {
            Task::Classify(model) => self.service.classify(vec![text], options("inputs"), model.activation).await?,
            _ => self.service.embed(vec![text], options("input"), None, None).await?,
        };
        self.truncated_inputs.fetch_add(truncated, Ordering::Relaxed);
        vectors.pop().ok_or(Error::Incomplete)
    }

    /// Answers a `body` that is already in OpenAI's JSON: a line of its batch files, or a chat's messages.
    pub async fn openai(&self, endpoint: Endpoint, body: Map<String, Value>) -> Result<Value, Error> {
        let service = self.service.for_record(body.get("model").and_then(Value::as_str));
        let (reply, truncated) = openai::answer(&service, endpoint, body.into()).await?;
        self.truncated_inputs.fetch_add(truncated, Ordering::Relaxed);
        Ok(reply)
    }

    /// Whether OpenAI's endpoints would sample for a request that says nothing about it.
    pub fn openai_samples_by_default(&self) -> bool {
        let saved = self.service.validator.defaults.settings.get("do_sample");
        !self.service.has_encoder() && saved.is_none_or(Value::is_null)
    }
}

/// Returns an `error` that is the record's own, and fails the run for one that is the server's.
pub fn record_error(error: Error) -> Result<Error, LoadError> {
    match error {
        Error::Overloaded | Error::Busy(_) | Error::Incomplete | Error::Unavailable(_) => Err(engine_failure(error)),
        Error::Rejected { .. } | Error::Invalid { .. } | Error::TooLong { .. } | Error::Template(_) => Ok(error),
        // These would come again with the same record, as logits that are not finite do.
        Error::Generation(_) | Error::DeadEnd(_) => Ok(error),
    }
}

pub fn engine_failure(why: impl std::fmt::Display) -> LoadError {
    LoadError::new(
        format!("the engine has failed: {why}"),
        "Run the same command again, for the records that are left.",
    )
}
