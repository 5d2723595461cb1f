//! Classifying and embedding, once for every dialect.

use axum::http::HeaderMap;

use super::passages::{Item, Passages, Reading};
use super::{Classifier, Embedder, Squash, Task};
use crate::Service;
use crate::error::{Error, require};
use crate::telemetry::{Account, counted};

pub(crate) struct Encoded {
    /// For each item, a score for each label or its embedding.
    pub(crate) vectors: Vec<Vec<f32>>,
    /// Those that the model read.
    pub(crate) tokens: usize,
    /// How many items were cut.
    pub(crate) truncated: usize,
}

impl Encoded {
    pub(crate) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert("x-prompt-tokens", self.tokens.into());
        headers.insert("x-truncated-inputs", self.truncated.into());
        headers
    }
}

impl Service {
    pub(crate) fn classifier(&self) -> Result<&Classifier, Error> {
        match self.task() {
            Task::Classify(classifier) => Ok(classifier),
            other => Err(other.refusal("classify it")),
        }
    }

    pub(crate) fn embedder(&self) -> Result<&Embedder, Error> {
        match self.task() {
            Task::Embed(embedder) => Ok(embedder),
            other => Err(other.refusal("embed it")),
        }
    }

    /// Scores in the order of the classifier's labels.
    pub(crate) async fn classify(&self, items: Vec<Item>, reading: Reading, squash: Squash) -> Result<Encoded, Error> {
        let mut encoded = self.encode(items, reading).await?;
        encoded.vectors.iter_mut().for_each(|logits| squash.apply(logits));
        Ok(encoded)
    }

    /// Unit vectors that are cut to fewer `dimensions` are scaled to unit length again. `unit_length` overrules the
    /// model's own choice.
    pub(crate) async fn embed(
        &self,
        items: Vec<Item>,
        reading: Reading,
        dimensions: Option<usize>,
        unit_length: Option<bool>,
    ) -> Result<Encoded, Error> {
        let &Embedder { dimensions: most, normalizes, is_normalized, .. } = self.embedder()?;
        require("dimensions", dimensions, format!("from 1 to {most}"), |count| (1..=most).contains(&count))?;
        let (mut encoded, dimensions) = (self.encode(items, reading).await?, dimensions.unwrap_or(most));
        for vector in &mut encoded.vectors {
            if normalizes && unit_length != Some(false) {
                normalize(vector);
            }
            vector.truncate(dimensions);
            if unit_length.unwrap_or(is_normalized && dimensions < most) {
                normalize(vector);
            }
        }
        Ok(encoded)
    }

    async fn encode(&self, items: Vec<Item>, reading: Reading) -> Result<Encoded, Error> {
        let admitted = async {
            let most = self.validator.limits.prompts;
            let rule = format!("1 to {most} texts (--max-client-batch-size)");
            require(reading.field, Some(items.len()), rule, |count| (1..=most).contains(&count))?;
            // A list takes one place: its passages hold no cache, and take turns with those of other requests.
            let slot = self.take_slots(1, reading.waits_for_room).await?;
            let (validator, task) = (self.validator.clone(), self.task.clone());
            let reading = tokio::task::spawn_blocking(move || Ok((reading.passages(&validator, &task, items)?, slot)));
            reading.await.or(Err(Error::Incomplete))?
        };
        let (Passages { passages, truncated }, _slot) = counted(1, admitted).await?;

        let tokens = passages.iter().map(|passage| passage.tokens.len()).sum();
        let mut account = Account::open(tokens, None);
        account.start(0);
        let vectors = self.engine.pool(passages).await.map_err(Error::from);
        account.close(vectors.as_ref().map(drop));
        Ok(Encoded { vectors: vectors?, tokens, truncated })
    }
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
