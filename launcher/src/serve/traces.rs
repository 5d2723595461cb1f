//! Sends the router's spans to an OpenTelemetry collector.

use std::time::Duration;

use opentelemetry::global;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use penstock_protocol::LoadError;

use crate::cli::flags::TraceFlags;

/// A collector that is down must not hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Traces(Option<SdkTracerProvider>);

impl Traces {
    pub fn start(flags: &TraceFlags) -> Result<Self, LoadError> {
        // Without a collector, the log still names a caller's trace.
        global::set_text_map_propagator(TraceContextPropagator::new());
        let Some(given) = flags.otlp_endpoint.as_deref().filter(|it| !it.is_empty()) else { return Ok(Self(None)) };
        let given = given.strip_prefix("grpc://").unwrap_or(given);
        let endpoint = if given.contains("://") { given.to_owned() } else { format!("http://{given}") };
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(&endpoint);
        let exporter = match endpoint.split_once("://") {
            Some(("http", _)) => Ok(exporter),
            Some(("https", _)) => Ok(exporter.with_tls_config(ClientTlsConfig::new().with_native_roots())),
            _ => Err("its scheme is neither http nor https".to_owned()),
        };
        let exporter = exporter.and_then(|it| it.build().map_err(|error| error.to_string())).map_err(|cause| {
            let remedy = "Give it a collector's gRPC address, such as http://localhost:4317.";
            LoadError::new(format!("--otlp-endpoint cannot be used: {cause}"), remedy)
        })?;
        let service = Resource::builder().with_service_name(flags.otlp_service_name.clone()).build();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(service).build();
        global::set_tracer_provider(provider.clone());
        Ok(Self(Some(provider)))
    }

    /// Sends the spans that are still waiting.
    pub async fn finish(self) {
        _ = tokio::task::spawn_blocking(|| self.0.map(|provider| provider.shutdown_with_timeout(FLUSH_TIMEOUT))).await;
    }
}
