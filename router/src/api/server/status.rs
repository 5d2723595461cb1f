//! The routes that describe the server and its models.

use axum::{Extension, Json};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::api::routing::{ModelQuery, Models, Purpose};
use crate::error::Error;
use crate::service::Task;
use crate::telemetry::LoraInfo;

/// Counters, gauges and histograms.
#[utoipa::path(get, path = "/metrics", tag = "Server", responses(
    (status = 200, description = "Prometheus text", body = String),
))]
pub(crate) async fn metrics(models: Models, Extension(metrics): Extension<PrometheusHandle>) -> String {
    let mut of_adapters = None::<LoraInfo>;
    for (_, adapters) in models.with_adapters() {
        let (info, usage) = (of_adapters.get_or_insert_default(), adapters.usage());
        info.most += adapters.capacity();
        info.running.extend(usage.running.into_keys());
        info.waiting.extend(usage.waiting.into_keys());
    }
    metrics.render() + &of_adapters.map(|info| info.render()).unwrap_or_default()
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: Option<String>,
    model_dtype: String,
    model_device_type: String,
    /// `text-generation`, `text-classification`, `feature-extraction` or `automatic-speech-recognition`.
    task: &'static str,
    /// A classifier's labels, in the order of its logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Vec<String>>,
    /// The length of an embedding.
    #[serde(skip_serializing_if = "Option::is_none")]
    dimensions: Option<usize>,
    is_encoder_decoder: bool,
    has_chat_template: bool,
    /// Whether a prompt may have images.
    images: bool,
    /// The sampling defaults for what a request leaves out, with the model's end tokens as `eos_token_id`.
    generation_config: Map<String, Value>,
    max_top_n_tokens: usize,
    max_concurrent_requests: usize,
    max_best_of: u32,
    max_stop_sequences: usize,
    max_input_tokens: usize,
    /// The older name of `max_input_tokens`.
    max_input_length: usize,
    max_total_tokens: usize,
    max_batch_total_tokens: usize,
    max_batch_size: usize,
    /// Always 0, as is `max_waiting_tokens`: no request waits for a batch to form.
    waiting_served_ratio: f32,
    max_waiting_tokens: usize,
    max_client_batch_size: usize,
    validation_workers: usize,
    /// TGI's name for its router, which clients test for.
    router: &'static str,
    version: &'static str,
    sha: Option<String>,
    docker_label: Option<String>,
}

/// A model, and the limits in force. It does not load the model.
#[utoipa::path(get, path = "/info", tag = "Server", params(ModelQuery), responses(
    (status = 200, description = "TGI's fields, old and new", body = Info),
))]
pub(crate) async fn info(models: Models, query: ModelQuery) -> Result<Json<Info>, Error> {
    let service = models.route(query.model.as_deref(), Purpose::Any).await?;
    let (identity, limits, batch) = (service.identity.clone(), &service.validator.limits, &service.validator.batch);
    let defaults = &service.validator.defaults;
    let end_tokens = service.task().generates().then(|| ("eos_token_id".into(), defaults.end_tokens.clone().into()));
    Ok(Json(Info {
        model_id: identity.model_id,
        model_sha: identity.sha,
        model_pipeline_tag: identity.pipeline_tag,
        model_dtype: identity.dtype,
        model_device_type: identity.device,
        task: service.task().name(),
        labels: if let Task::Classify(classifier) = service.task() { Some(classifier.labels.clone()) } else { None },
        dimensions: service.embedder().ok().map(|embedder| embedder.dimensions),
        is_encoder_decoder: service.has_encoder(),
        has_chat_template: !service.validator.template.is_absent(),
        images: service.reads_images(),
        generation_config: defaults.settings.clone().into_iter().chain(end_tokens).collect(),
        max_top_n_tokens: limits.top_tokens,
        max_concurrent_requests: limits.concurrent_requests,
        max_best_of: limits.choices,
        max_stop_sequences: limits.stop_sequences,
        max_input_tokens: limits.input_tokens,
        max_input_length: limits.input_tokens,
        max_total_tokens: limits.total_tokens,
        max_batch_total_tokens: batch.blocks / batch.layout.groups.len() * batch.layout.block_tokens,
        max_batch_size: batch.requests.min(limits.concurrent_requests),
        waiting_served_ratio: 0.0,
        max_waiting_tokens: 0,
        max_client_batch_size: limits.prompts,
        validation_workers: identity.validation_workers,
        router: "text-generation-router",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    }))
}
