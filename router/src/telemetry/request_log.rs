//! One HTTP request, from its headers to its last token: its id, its span and its line in the log.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use axum::Router;
use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use metrics::counter;
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use parking_lot::Mutex;

use super::labels::ModelLabel;
use crate::id::fresh_id;

const ID_HEADER: &str = "x-request-id";
const LONGEST_ID: usize = 128;
const TRACER: &str = "penstock";

tokio::task_local! {
    static CURRENT: Arc<RequestLog>;
}

/// A stream's generations hold it past its handler. The last to let go ends the span and writes the line.
pub(super) struct RequestLog {
    pub(super) arrived: Instant,
    id: String,
    method: &'static str,
    /// The route's pattern: the path itself is the client's text.
    route: String,
    /// Probes and pages have no span.
    trace: Option<Context>,
    pub(super) stats: Mutex<RequestStats>,
}

#[derive(Default)]
pub(super) struct RequestStats {
    /// There is none if the client left first.
    status: Option<StatusCode>,
    /// There is none unless it has been routed to a model.
    model: Option<ModelLabel>,
    /// The name of its API key.
    key: Option<String>,
    /// Whether it has come as far as the service.
    pub(super) is_counted: bool,
    pub(super) input_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) output_tokens: usize,
    pub(super) first_token: Option<Instant>,
    pub(super) failure: Option<Failure>,
}

/// How a request failed in the engine, which may be after its status has gone out.
pub(super) struct Failure {
    pub(super) label: &'static str,
    /// There is none if the client left.
    pub(super) cause: Option<String>,
}

/// Gives each request of `routes` an id, a line in the log and, if a tracer is installed, a trace.
pub fn observed(routes: Router) -> Router {
    routes.layer(from_fn(observe))
}

/// Files the request whose handler is running under this `model`.
pub(crate) fn note_model(model: ModelLabel) {
    RequestLog::current().into_iter().for_each(|log| log.stats.lock().model = Some(model.clone()));
}

/// Files the request whose handler is running under the API key with this `name`.
pub(crate) fn note_key(name: &str) {
    RequestLog::current().into_iter().for_each(|log| log.stats.lock().key = Some(name.into()));
}

async fn observe(request: Request, next: Next) -> Response {
    let log = Arc::new(RequestLog::begin(&request));
    let mut response = CURRENT.scope(log.clone(), next.run(request)).await;
    log.stats.lock().status = Some(response.status());
    if let Ok(id) = HeaderValue::from_str(&log.id) {
        response.headers_mut().insert(ID_HEADER, id);
    }
    response
}

impl RequestLog {
    fn begin(request: &Request) -> Self {
        let headers = Headers(request.headers());
        let is_plain = |id: &&str| {
            (1..=LONGEST_ID).contains(&id.len())
                && id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:=/+".contains(&it))
        };
        let id = headers.get(ID_HEADER).filter(is_plain).map_or_else(|| fresh_id("req"), str::to_owned);
        let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
        let method =
            ["GET", "POST", "OPTIONS", "HEAD"].into_iter().find(|it| request.method() == *it).unwrap_or("_OTHER");
        let trace = (request.method() == Method::POST).then(|| {
            let (parent, tracer) = (global::get_text_map_propagator(|it| it.extract(&headers)), global::tracer(TRACER));
            let span = tracer.span_builder(format!("{method} {route}")).with_kind(SpanKind::Server);
            parent.with_span(span.start_with_context(&tracer, &parent))
        });
        Self { arrived: Instant::now(), id, method, route, trace, stats: Mutex::default() }
    }

    /// Returns the log of the request whose handler is running, if requests are [`observed`].
    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Adds a stage that is over to the trace.
    pub(super) fn add_stage(&self, name: &'static str, from: Instant, to: Instant) {
        let Some(trace) = self.trace.as_ref().filter(|trace| trace.span().is_recording()) else { return };
        let (tracer, by_the_clock) = (global::tracer(TRACER), |time: Instant| SystemTime::now() - time.elapsed());
        let stage = tracer.span_builder(name).with_start_time(by_the_clock(from));
        stage.start_with_context(&tracer, trace).end_with_timestamp(by_the_clock(to));
    }

    fn end_span(&self, trace: &Context, stats: &RequestStats) {
        let (span, count) = (trace.span(), |name: &'static str, count: usize| KeyValue::new(name, count as i64));
        span.set_attributes([
            KeyValue::new("http.request.method", self.method),
            KeyValue::new("http.route", self.route.clone()),
            KeyValue::new("penstock.request_id", self.id.clone()),
            count("gen_ai.usage.input_tokens", stats.input_tokens),
            count("gen_ai.usage.output_tokens", stats.output_tokens),
            count("penstock.cached_tokens", stats.cached_tokens),
        ]);
        span.set_attributes(stats.model.as_ref().map(|it| KeyValue::new("gen_ai.request.model", it.name().to_owned())));
        span.set_attributes(stats.status.map(|status| count("http.response.status_code", status.as_u16().into())));
        span.set_attributes(stats.failure.as_ref().map(|failure| KeyValue::new("error.type", failure.label)));
        if let Some(cause) = stats.failure.as_ref().and_then(|failure| failure.cause.clone()) {
            span.set_status(Status::error(cause));
        }
        span.end();
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let stats = self.stats.lock();
        let _model = stats.model.as_ref().map(ModelLabel::enter);
        // nginx's number for a client that has left.
        let status = stats.status.map_or(499, |status| status.as_u16());
        counter!("penstock_http_requests", "route" => self.route.clone(), "status" => status.to_string()).increment(1);
        if let Some(key) = &stats.key {
            counter!("penstock_key_requests", "key" => key.clone(), "status" => status.to_string()).increment(1);
        }
        if !stats.is_counted && self.trace.is_some() && matches!(status, 400 | 413 | 415 | 422) {
            counter!("tgi_request_count").increment(1);
            counter!("tgi_request_failure", "err" => "validation").increment(1);
        }
        self.trace.iter().for_each(|trace| self.end_span(trace, &stats));

        let span = self.trace.as_ref().map(|trace| trace.span().span_context().clone()).filter(|it| it.is_valid());
        let milliseconds = |until: Instant| (until - self.arrived).as_millis() as u64;
        let counted = |count: usize| (stats.input_tokens > 0).then_some(count);
        let cause = stats.failure.as_ref().and_then(|failure| failure.cause.as_deref());
        macro_rules! line {
            ($level:ident) => {
                tracing::$level!(
                    request_id = self.id,
                    trace_id = span.map(|span| span.trace_id().to_string()),
                    status,
                    model = stats.model.as_ref().map(ModelLabel::name),
                    key = stats.key.as_deref(),
                    input_tokens = counted(stats.input_tokens),
                    cached_tokens = counted(stats.cached_tokens),
                    output_tokens = counted(stats.output_tokens),
                    first_token_ms = stats.first_token.map(milliseconds),
                    total_ms = milliseconds(Instant::now()),
                    failure = stats.failure.as_ref().map(|failure| failure.label),
                    cause,
                    "{} {}",
                    self.method,
                    self.route
                )
            };
        }
        match (cause, &self.trace) {
            (Some(_), _) => line!(error),
            (None, Some(_)) => line!(info),
            (None, None) => line!(debug),
        }
    }
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}
