//! The buckets of the metrics that have vLLM's names, as its dashboards and llm-d expect them.

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder};

pub(super) const PREFIX: &str = "vllm:";

const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];
const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
const STEP_TOKENS: &[f64] = &[1.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 16384.0];
const CHOICES: &[f64] = &[1.0, 2.0, 5.0, 10.0, 20.0];

/// Each histogram with its buckets. With vLLM's own, a fleet of both servers can be summed.
pub(super) fn histograms(context: usize) -> Vec<(String, Vec<f64>)> {
    let steps = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_usize.pow(power)));
    let lengths: Vec<f64> = steps.take_while(|&length| length <= context).map(|length| length as f64).collect();
    [
        ("e2e_request_latency_seconds", REQUEST_SECONDS),
        ("request_queue_time_seconds", REQUEST_SECONDS),
        ("request_inference_time_seconds", REQUEST_SECONDS),
        ("request_prefill_time_seconds", REQUEST_SECONDS),
        ("request_decode_time_seconds", REQUEST_SECONDS),
        ("time_to_first_token_seconds", FIRST_TOKEN_SECONDS),
        ("inter_token_latency_seconds", TOKEN_SECONDS),
        ("request_time_per_output_token_seconds", TOKEN_SECONDS),
        ("iteration_tokens_total", STEP_TOKENS),
        ("request_params_n", CHOICES),
        ("request_params_max_tokens", &lengths),
        ("request_prompt_tokens", &lengths),
        ("request_prefill_kv_computed_tokens", &lengths),
        ("request_generation_tokens", &lengths),
        ("request_max_num_generation_tokens", &lengths),
    ]
    .map(|(name, buckets)| (format!("{PREFIX}{name}"), buckets.to_vec()))
    .into()
}

pub(super) fn with_buckets(builder: PrometheusBuilder, context: usize) -> Result<PrometheusBuilder, BuildError> {
    let mut histograms = histograms(context).into_iter();
    histograms
        .try_fold(builder, |builder, (name, buckets)| builder.set_buckets_for_metric(Matcher::Full(name), &buckets))
}
