//! Requests to the server that is measured.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::{TryStreamExt, stream};
use penstock_protocol::LoadError;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Map, Value, json};

use super::address::Address;
use super::failure::{Cause, Failure};
use super::reply::{Reply, StreamTimer};
use super::sse;
use crate::harness::clipped;

const EVENT_STREAM: &str = "text/event-stream";
const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_QUOTED_CHARACTERS: usize = 300;

pub struct Server {
    pub address: Address,
    /// What every request has, besides its prompt and its length.
    pub fields: Map<String, Value>,
    http: Client,
    key: Option<String>,
    timeout: Duration,
}

impl Server {
    pub fn new(address: Address, key: Option<&str>, timeout: Duration) -> Result<Self, LoadError> {
        let key = key.map(str::trim).filter(|key| !key.is_empty()).map(str::to_owned);
        let mut headers = HeaderMap::new();
        if let Some(key) = &key {
            let mut header = HeaderValue::try_from(format!("Bearer {key}")).map_err(|_| {
                LoadError::new("the API key has a character that no header may have", "Set --api-key or API_KEY again.")
            })?;
            header.set_sensitive(true);
            headers.insert(AUTHORIZATION, header);
        }
        // No connection is used twice. A server may close one just as it is taken up again, which would count as its
        // failure, and one with a thread for each connection would spend them on those that idle.
        let http = Client::builder()
            .user_agent(concat!("penstock/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(Policy::none())
            .pool_max_idle_per_host(0);
        let http = if address.is_loopback() { http.no_proxy() } else { http }.build().map_err(|error| {
            let cause = format!("cannot make an HTTP client: {}", Failure::from(error).detail);
            LoadError::new(cause, "Check the system's certificates and the variables that name a proxy.")
        })?;
        Ok(Self { address, fields: Map::new(), http, key, timeout })
    }

    /// The ids that the server lists.
    pub async fn models(&self) -> Result<Vec<String>, Failure> {
        let list = async { body(accepted(self.http.get(self.address.models.clone())).await?).await };
        let list: Value = serde_json::from_str(&self.guarded(Instant::now(), list).await?).unwrap_or_default();
        let models = list["data"].as_array().into_iter().flatten();
        Ok(models.filter_map(|model| model["id"].as_str()).map(str::to_owned).collect())
    }

    pub fn request(&self, prompt: &str, tokens: usize) -> RequestBuilder {
        let mut body = Value::from(self.fields.clone());
        body["max_tokens"] = tokens.into();
        match self.address.chat {
            true => body["messages"] = json!([{"role": "user", "content": prompt}]),
            false => body["prompt"] = prompt.into(),
        }
        self.http.post(self.address.generate.clone()).header(ACCEPT, EVENT_STREAM).json(&body)
    }

    /// Sends `request`, and times its reply from when it was `due`.
    pub async fn stream(&self, request: RequestBuilder, due: Instant) -> Result<Reply, Failure> {
        self.guarded(due, stream(request, due)).await
    }

    /// Puts `work` under the time limit, and makes its failure fit to print.
    async fn guarded<T>(&self, due: Instant, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let late = |_| Err(Failure::new(Cause::Timeout, format!("no whole reply came in {:?}", self.timeout)));
        let result = tokio::time::timeout_at((due + self.timeout).into(), work).await.unwrap_or_else(late);
        result.map_err(|Failure { cause, detail }| Failure { cause, detail: self.quote(&detail) })
    }

    /// `text` as one short line, without the key and without anything that a terminal or XML would act on.
    pub fn quote(&self, text: &str) -> String {
        let text = self.key.as_ref().map_or_else(|| text.to_owned(), |key| text.replace(key, "[key]"));
        let escaped = |character: char| {
            let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            let is_unsafe = character.is_control() || reorders || matches!(character, '\u{fffe}' | '\u{ffff}');
            if is_unsafe { character.escape_default().to_string() } else { character.into() }
        };
        clipped(&text, MAX_QUOTED_CHARACTERS).chars().map(escaped).collect()
    }
}

async fn stream(request: RequestBuilder, due: Instant) -> Result<Reply, Failure> {
    let response = accepted(request).await?;
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or("of no type");
    if !kind.to_lowercase().starts_with(EVENT_STREAM) {
        let opening = format!("the reply is {kind}");
        return Err(Failure::new(Cause::NoStream, format!("{opening}: {}", body(response).await?.trim())));
    }
    let chunks = stream::try_unfold(response, async |mut response| {
        Ok(response.chunk().await?.map(|bytes| (bytes.to_vec(), response)))
    });
    let (mut events, mut timer) = (pin!(sse::events(chunks)), StreamTimer::default());
    while !timer.is_done
        && let Some(event) = events.try_next().await?
    {
        timer.read(event, due.elapsed())?;
    }
    timer.finish(due.elapsed())
}

async fn accepted(request: RequestBuilder) -> Result<Response, Failure> {
    let response = request.send().await?;
    let (status, location) = (response.status(), response.headers().get(LOCATION).and_then(|it| it.to_str().ok()));
    let cause = Cause::Status(status.as_u16());
    match location.and_then(|location| location.split('?').next()) {
        _ if status.is_success() => Ok(response),
        Some(location) if status.is_redirection() => Err(Failure::new(cause, format!("it redirects to {location}"))),
        _ => Err(Failure::from_body(cause, &body(response).await.unwrap_or_default())),
    }
}

/// Reads the body up to a limit that is enough for any model list or error message.
async fn body(mut response: Response) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_BODY_BYTES
        && let Some(more) = response.chunk().await?
    {
        bytes.extend_from_slice(&more);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
