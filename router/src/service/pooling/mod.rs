//! `embed`, `classify` and `rerank`: the requests whose answer is a pooled vector.

mod inputs;

use std::sync::Arc;

pub use self::inputs::{PoolingOptions, PoolingText, Truncation};
use super::core::Service;
use super::task::{Embedder, ScoreActivation, Task};
use crate::error::{Error, require};
use crate::telemetry::{RequestMetrics, counted};

pub struct Pooled {
    /// For each item, a score for each label or its embedding.
    pub vectors: Vec<Vec<f32>>,
    /// The number of tokens that the model read.
    pub tokens: usize,
    /// How many items were cut.
    pub truncated: usize,
}

impl Service {
    pub fn embedder(&self) -> Result<&Embedder, Error> {
        match self.task() {
            Task::Embed(embedder) => Ok(embedder),
            other => Err(other.mismatch("embed it")),
        }
    }

    /// The activation that sentence-transformers' `CrossEncoder` would rerank with.
    pub fn rerank_activation(&self) -> Result<ScoreActivation, Error> {
        match self.task() {
            Task::Classify(classifier) if classifier.labels.len() == 1 => Ok(classifier.rerank_activation),
            other => Err(other.mismatch("rerank it, which takes a cross-encoder with one label")),
        }
    }

    /// Each document's vector is its one score for the `query`.
    pub async fn rerank(
        &self,
        query: String,
        documents: &[String],
        reading: PoolingOptions,
        activation: ScoreActivation,
    ) -> Result<Pooled, Error> {
        self.rerank_activation()?;
        let query: Arc<str> = query.into();
        let pairs = documents.iter().map(|text| PoolingText::Pair(query.clone(), text.clone()));
        self.classify(pairs.collect(), reading, activation).await
    }

    /// Scores in the order of the classifier's labels.
    pub async fn classify(
        &self,
        items: Vec<PoolingText>,
        reading: PoolingOptions,
        activation: ScoreActivation,
    ) -> Result<Pooled, Error> {
        let mut encoded = self.encode(items, reading).await?;
        encoded.vectors.iter_mut().for_each(|logits| activation.apply(logits));
        Ok(encoded)
    }

    /// Unit vectors that are cut to fewer `dimensions` are scaled to unit length again. `unit_length` overrules the
    /// model's own choice.
    pub async fn embed(
        &self,
        items: Vec<PoolingText>,
        reading: PoolingOptions,
        dimensions: Option<usize>,
        unit_length: Option<bool>,
    ) -> Result<Pooled, Error> {
        let &Embedder { dimensions: most, normalizes, is_normalized, .. } = self.embedder()?;
        require("dimensions", dimensions, 1..=most, format_args!("from 1 to {most}"))?;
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

    async fn encode(&self, items: Vec<PoolingText>, reading: PoolingOptions) -> Result<Pooled, Error> {
        let admitted = async {
            let most = self.validator.limits.prompts;
            let rule = format!("1 to {most} texts (--max-client-batch-size)");
            require(reading.field, Some(items.len()), 1..=most, rule)?;
            // A list takes one place: its inputs hold no cache, and take turns with those of other requests.
            let slot = self.take_slots(1).await?;
            let (validator, task) = (self.validator.clone(), self.task.clone());
            tokio::task::spawn_blocking(move || Ok((reading.encode(&validator, &task, items)?, slot))).await?
        };
        let ((inputs, truncated), _slot) = counted(1, admitted).await?;

        let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
        let mut metrics = RequestMetrics::open(tokens, None);
        metrics.start(0);
        let vectors = self.engine.pool(inputs).await;
        metrics.close(vectors.as_ref().map(drop));
        Ok(Pooled { vectors: vectors?, tokens, truncated })
    }
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
