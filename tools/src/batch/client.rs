//! The server's routes, called inside the process, so that a record is validated and answered as a request is.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use metrics_exporter_prometheus::PrometheusBuilder;
use penstock_protocol::LoadError;
use penstock_router::api::routes;
use penstock_router::http::Access;
use penstock_router::service::Service;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::ServiceExt;

/// A request for several choices takes several slots, so it or the next may find none.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(10);

pub struct Client {
    routes: Router,
    pub info: Info,
    cut_texts: AtomicU64,
}

#[derive(Clone, Deserialize)]
pub struct Info {
    pub task: Task,
    pub model_sha: Option<String>,
    pub model_dtype: String,
    pub is_encoder_decoder: bool,
    pub has_chat_template: bool,
    /// The settings that hold where a request is silent.
    #[serde(default)]
    pub generation_config: Value,
    pub max_concurrent_requests: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    TextGeneration,
    TextClassification,
    FeatureExtraction,
}

/// An answer, or a refusal that is the request's own fault.
pub struct Reply {
    pub status: StatusCode,
    body: Bytes,
}

impl Client {
    pub async fn new(service: Service) -> Result<Self, LoadError> {
        let access = Access { api_key: None, browsers: Default::default(), payload_limit: usize::MAX };
        let routes = routes(service, access, Default::default(), PrometheusBuilder::new().build_recorder().handle());
        let info = send(&routes, Request::get("/info").body(Body::empty())).await?;
        Ok(Self { info: Reply::read(info).await?.parse()?, routes, cut_texts: AtomicU64::new(0) })
    }

    /// Fails only if the server does.
    pub async fn post(&self, route: &str, body: &Value) -> Result<Reply, LoadError> {
        let response = self.start(route, body).await?;
        let cut = response.headers().get("x-truncated-inputs").and_then(|count| count.to_str().ok()?.parse().ok());
        self.cut_texts.fetch_add(cut.unwrap_or(0), Ordering::Relaxed);
        Reply::read(response).await
    }

    /// How many texts a classifier or an embedding model has read only a part of.
    pub fn cut_texts(&self) -> u64 {
        self.cut_texts.load(Ordering::Relaxed)
    }

    /// Why a request for a stream is refused, if it is. Nothing is generated.
    pub async fn refusal_of_stream(&self, route: &str, body: &Value) -> Result<Option<String>, LoadError> {
        match self.start(route, body).await? {
            stream if stream.status().is_success() => Ok(None),
            refusal => Ok(Reply::read(refusal).await?.refusal()),
        }
    }

    async fn start(&self, route: &str, body: &Value) -> Result<Response, LoadError> {
        let body = Bytes::from(body.to_string());
        loop {
            let request = Request::post(route).header("content-type", "application/json").body(body.clone().into());
            match send(&self.routes, request).await? {
                full if full.status() == StatusCode::TOO_MANY_REQUESTS => tokio::time::sleep(WAIT_FOR_ROOM).await,
                response => return Ok(response),
            }
        }
    }
}

async fn send(routes: &Router, request: axum::http::Result<Request>) -> Result<Response, LoadError> {
    let Ok(response) = routes.clone().oneshot(request.map_err(failure)?).await;
    Ok(response)
}

impl Reply {
    async fn read(response: Response) -> Result<Self, LoadError> {
        let status = response.status();
        let reply = Self { status, body: to_bytes(response.into_body(), usize::MAX).await.map_err(failure)? };
        // Logits that are not finite are a 500 on OpenAI's routes, but would come again with the same record.
        let is_servers =
            |why: &String| status.is_server_error() && !why.starts_with("Request failed during generation");
        reply.refusal().filter(is_servers).map_or(Ok(reply), |why| Err(failure(why)))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, LoadError> {
        serde_json::from_slice(&self.body).map_err(failure)
    }

    pub fn refusal(&self) -> Option<String> {
        (!self.status.is_success()).then(|| {
            let body: Value = self.parse().unwrap_or_default();
            let why = body["error"].as_str().or(body["error"]["message"].as_str()).unwrap_or(self.status.as_str());
            why.trim_start_matches("Input validation error: ").to_owned()
        })
    }
}

pub fn failure(why: impl std::fmt::Display) -> LoadError {
    LoadError::new(
        format!("the engine has failed: {why}"),
        "Run the same command again, for the records that are left.",
    )
}
