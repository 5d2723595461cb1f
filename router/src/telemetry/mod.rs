//! What an operator sees of requests: metrics, a log line and a trace. None of them holds a prompt, an output or a key.

mod labels;
mod lora_info;
mod request_log;
mod request_metrics;
mod vllm;

use metrics::histogram;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use self::labels::Labelled;
pub use self::labels::ModelLabel;
pub(crate) use self::lora_info::LoraInfo;
pub use self::request_log::observed;
pub(crate) use self::request_log::{note_key, note_model};
pub(crate) use self::request_metrics::{RequestMetrics, counted};

/// Installs the process's recorder, for these `models`. The limits are the highest that any of them has.
pub fn install_recorder(
    models: &[ModelLabel],
    max_input_tokens: usize,
    max_total_tokens: usize,
) -> std::io::Result<PrometheusHandle> {
    let builder = with_tgis_buckets(max_input_tokens, max_total_tokens);
    let builder = builder.and_then(|builder| vllm::with_buckets(builder, max_total_tokens));
    let recorder = builder.map_err(std::io::Error::other)?.build_recorder();
    let handle = recorder.handle();
    let only = if let [only] = models { Some(only.clone()) } else { None };
    metrics::set_global_recorder(Labelled { recorder, only })
        .map_err(|error| std::io::Error::other(error.to_string()))?;
    // A series that first appears with a count has no rate, so each is listed before the first request.
    for model in models {
        let _model = model.enter();
        vllm::histograms(max_total_tokens).into_iter().for_each(|(name, _)| _ = histogram!(name));
        request_metrics::list_counters();
    }
    Ok(handle)
}

/// With TGI's buckets, dashboards made for it keep their meaning.
fn with_tgis_buckets(max_input_tokens: usize, max_total_tokens: usize) -> Result<PrometheusBuilder, BuildError> {
    let durations: Vec<f64> = (1..=35).map(|power| 0.0001 * 1.5_f64.powi(power)).collect();
    let up_to = |most: usize| (1..=100).map(|part| most as f64 / 100.0 * f64::from(part)).collect::<Vec<_>>();
    let named = |name: &str| Matcher::Full(name.into());
    PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("duration".into()), &durations)?
        .set_buckets_for_metric(named("tgi_request_input_length"), &up_to(max_input_tokens))?
        .set_buckets_for_metric(named("tgi_request_generated_tokens"), &up_to(max_total_tokens))?
        .set_buckets_for_metric(named("tgi_request_max_new_tokens"), &up_to(max_total_tokens))?
        .set_buckets_for_metric(named("tgi_batch_next_size"), &(1..=1024).map(f64::from).collect::<Vec<_>>())
}
