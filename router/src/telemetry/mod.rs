//! What an operator sees of requests: metrics, a log line and a trace. None of them holds a prompt, an output or a key.

mod request_log;
mod request_metrics;

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder};

pub use self::request_log::observed;
pub(crate) use self::request_metrics::{RequestMetrics, counted};

/// A recorder with TGI's buckets, so that dashboards made for it keep their meaning.
pub fn recorder(max_input_tokens: usize, max_total_tokens: usize) -> Result<PrometheusBuilder, BuildError> {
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
