//! `embed`, `classify` and `rerank`: the requests whose answer is a pooled vector.

mod inputs;

use std::sync::Arc;

pub use self::inputs::{PoolingOptions, PoolingText, Truncation};
use super::core::Service;
use super::task::{Embedder, ScoreActivation, Task};
use crate::budget::costs::tokenizing;
use crate::error::{Error, require};
use crate::telemetry::{RequestMetrics, counted};

/// An input's token and its type, in the queue and in the step that computes it.
const TOKEN_BYTES: usize = 16;
/// What a vector's number takes while it is written into a reply, at worst by way of a JSON value.
const NUMBER_BYTES: usize = 100;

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

    /// The activation that sentence-transformers' `CrossEncoder` would rerank with. A cosine needs none.
    pub fn rerank_activation(&self) -> Result<ScoreActivation, Error> {
        match self.task() {
            Task::Classify(classifier) if classifier.labels.len() == 1 => Ok(classifier.rerank_activation),
            Task::Embed(_) => Ok(ScoreActivation::None),
            other => Err(other.mismatch("rerank it, which takes an embedding model or a cross-encoder with one label")),
        }
    }

    /// Each document's vector is its one score. There is one query for all the documents, or one for each.
    pub async fn rerank(
        &self,
        queries: Vec<String>,
        documents: &[String],
        reading: PoolingOptions,
        activation: ScoreActivation,
    ) -> Result<Pooled, Error> {
        self.rerank_activation()?;
        let count = queries.len();
        if count != 1 && count != documents.len() {
            let reason = format!("has {} texts for {count} queries; give one query, or one for each", documents.len());
            return Err(Error::invalid(reading.field, reason));
        }
        if self.embedder().is_ok() {
            return self.cosines(queries, documents, reading).await;
        }
        let queries: Vec<Arc<str>> = queries.into_iter().map(Into::into).collect();
        let pairs = queries.iter().cycle().zip(documents);
        let pairs = pairs.map(|(query, text)| PoolingText::Pair(query.clone(), text.clone()));
        self.classify(pairs.collect(), reading, activation).await
    }

    /// A prompt that the request names goes before the queries alone, as it does in a pair.
    async fn cosines(&self, queries: Vec<String>, texts: &[String], reading: PoolingOptions) -> Result<Pooled, Error> {
        let of_texts = PoolingOptions { prompt_name: None, ..reading.clone() };
        let texts =
            self.embed(texts.iter().cloned().map(PoolingText::Text).collect(), of_texts, None, Some(true)).await?;
        let (queries, reading) =
            (queries.into_iter().map(PoolingText::Text), PoolingOptions { field: "query", ..reading });
        let queries = self.embed(queries.collect(), reading, None, Some(true)).await?;
        let cosine = |(query, text): (&Vec<f32>, &Vec<f32>)| vec![query.iter().zip(text).map(|(a, b)| a * b).sum()];
        Ok(Pooled {
            vectors: queries.vectors.iter().cycle().zip(&texts.vectors).map(cosine).collect(),
            tokens: queries.tokens + texts.tokens,
            truncated: queries.truncated + texts.truncated,
        })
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
        let account = self.account();
        let admitted = async {
            let most = self.validator.limits.prompts;
            let rule = format!("1 to {most} texts (--max-client-batch-size)");
            require(reading.field, Some(items.len()), 1..=most, rule)?;
            // A list takes one place: its inputs hold no cache, and take turns with those of other requests.
            let slot = self.take_slots(1).await?;
            let (validator, task) = (self.validator.clone(), self.task.clone());
            let memory = tokenizing(items.iter().flat_map(lengths));
            let job = move || reading.encode(&validator, &task, items).map(|encoded| (encoded, slot));
            let ((inputs, truncated), slot) = account.run(memory, job).await??;
            let tokens: usize = inputs.iter().map(|input| input.tokens.len()).sum();
            let held = account.hold(TOKEN_BYTES * tokens + inputs.len() * self.vector_length() * size_of::<f32>())?;
            Ok((inputs, truncated, tokens, (slot, held), self.engine_for(None).await?))
        };
        let (inputs, truncated, tokens, (slot, _held), engine) = counted(&self.engine.model, 1, admitted).await?;

        let numbers = inputs.len() * self.vector_length();
        let mut metrics = RequestMetrics::open(&self.engine.model, tokens, 1, None);
        metrics.start(0);
        self.engine.count_input(tokens);
        let vectors = engine.pool(inputs).await;
        metrics.close(vectors.as_ref().map(drop));
        drop((slot, engine));
        let vectors = vectors?;
        account.step_aside_to_reply(NUMBER_BYTES * numbers).await;
        Ok(Pooled { vectors, tokens, truncated })
    }

    fn vector_length(&self) -> usize {
        match self.task() {
            Task::Embed(embedder) => embedder.dimensions,
            Task::Classify(classifier) => classifier.labels.len(),
            _ => 0,
        }
    }
}

fn lengths(item: &PoolingText) -> [usize; 2] {
    match item {
        PoolingText::Text(text) => [text.len(), 0],
        PoolingText::Pair(first, second) => [first.len(), second.len()],
        PoolingText::Tokens(tokens) => [tokens.len() / 8, 0],
    }
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
