//! The headers that TGI's clients read from a reply.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderValue};

use crate::service::{Generation, Pooled, Service};

pub(crate) struct Timing {
    arrived: Instant,
    characters: usize,
    compute_type: HeaderValue,
}

impl Timing {
    /// Starts timing a request with this many characters of input.
    pub(crate) fn start(service: &Service, characters: usize) -> Self {
        let compute_type = HeaderValue::from_str(&service.compute_type).unwrap_or(HeaderValue::from_static("unknown"));
        Self { arrived: Instant::now(), characters, compute_type }
    }

    pub(super) fn opening_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert("x-compute-type", self.compute_type.clone());
        headers.insert("x-compute-characters", self.characters.into());
        headers
    }

    /// Makes the headers of a complete reply. The times are those of the first generation.
    pub(crate) fn headers(&self, generations: &[Generation]) -> HeaderMap {
        let (mut headers, now) = (self.opening_headers(), Instant::now());
        let (queued, started) = generations.first().map_or((now, now), |first| (first.queued, first.started));
        let generated: usize = generations.iter().map(|it| it.output_tokens).sum();
        let milliseconds = |time: Duration| time.as_millis() as usize;
        for (name, value) in [
            ("x-total-time", milliseconds(now - self.arrived)),
            ("x-validation-time", milliseconds(queued - self.arrived)),
            ("x-queue-time", milliseconds(started - queued)),
            ("x-inference-time", milliseconds(now - started)),
            ("x-time-per-token", milliseconds(now - started) / generated.max(1)),
            ("x-prompt-tokens", generations.iter().map(|it| it.input_tokens).sum()),
            ("x-generated-tokens", generated),
        ] {
            headers.insert(name, value.into());
        }
        if let Ok(seconds) = (now - self.arrived).as_secs_f64().to_string().try_into() {
            headers.insert("x-compute-time", seconds);
        }
        headers
    }
}

pub(crate) fn pooling_headers(encoded: &Pooled) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("x-prompt-tokens", encoded.tokens.into());
    headers.insert("x-truncated-inputs", encoded.truncated.into());
    headers
}
