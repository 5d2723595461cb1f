//! The model's name and version, and the repository that it is in.

use std::path::Path;

use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{Error, Rejection};
use crate::http::{Body, Bytes};
use crate::service::{Identity, Service};

/// The names that the example clients of TensorRT-LLM's and vLLM's back ends have written into them.
const STOCK_NAMES: [&str; 2] = ["ensemble", "vllm_model"];
const ONE_MODEL: &str = "a server has one model for as long as it runs";

/// What is not said here follows from the model's id.
#[derive(Default)]
pub struct Repository {
    pub name: Option<String>,
    pub version: Option<String>,
    /// The repository's other models, which this server does not serve.
    pub others: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Model {
    pub(super) name: String,
    pub(super) version: String,
    id: String,
    others: Vec<String>,
}

impl Model {
    pub(crate) fn new(Identity { model_id: id, sha, .. }: &Identity, repository: Repository) -> Self {
        let (name, version) = if sha.is_some() { (id.clone(), None) } else { named_by_path(id) };
        let version = repository.version.or(version).unwrap_or_else(|| "1".into());
        Self { name: repository.name.unwrap_or(name), version, id: id.clone(), others: repository.others }
    }

    /// Refuses a `NAME` or `NAME/versions/N` that is not this model.
    pub(super) fn check(&self, asked: &str) -> Result<(), Error> {
        let (name, version) = asked.rsplit_once("/versions/").unwrap_or((asked, &self.version));
        let last = self.name.rsplit('/').next().unwrap_or_default();
        let is_stock = STOCK_NAMES.contains(&name) && !self.others.iter().any(|other| other == name);
        let reason = if !is_stock && ![&*self.name, &self.id, last].contains(&name) {
            format!("this server has the model `{}`, not `{name:.200}`; --model-name renames it", self.name)
        } else if version != self.version {
            format!("this server has version {} of `{}`, not version {version:.40}", self.version, self.name)
        } else {
            return Ok(());
        };
        Err(Rejection::NotFound.because(reason))
    }

    /// Like OpenAI's `model`, the name in a text route is often a guess that the client cannot check. One that the
    /// server knows is no guess.
    pub(super) fn guessed(self, asked: &str) -> Result<Self, Error> {
        let name = asked.rsplit_once("/versions/").map_or(asked, |(name, _)| name);
        if self.others.iter().any(|other| other == name) || self.check(name).is_ok() {
            self.check(asked)?;
        }
        Ok(self.called(asked))
    }

    /// Describes the model under the name that a request gave, if that is one of its own.
    pub(super) fn called(self, asked: &str) -> Self {
        let name = asked.rsplit_once("/versions/").map_or(asked, |(name, _)| name);
        if self.check(asked).is_ok() { Self { name: name.into(), ..self } } else { self }
    }
}

/// The last part of a folder's or a file's path; of Triton's `NAME/1`, the name and the version.
fn named_by_path(id: &str) -> (String, Option<String>) {
    let path = std::path::absolute(id).unwrap_or_else(|_| id.into());
    let last = |path: &Path| path.file_name().map(|name| name.to_string_lossy().into_owned());
    match (path.parent().and_then(last), last(&path)) {
        (Some(name), Some(version)) if version.parse::<u64>().is_ok() => (name, Some(version)),
        (_, Some(name)) => {
            let bare = [".tar.gz", ".tgz", ".tar", ".gguf"].iter().find_map(|ending| name.strip_suffix(ending));
            (bare.unwrap_or(&name).into(), None)
        }
        (_, None) => ("model".into(), None),
    }
}

#[derive(Deserialize, ToSchema)]
struct IndexBody {
    /// List only what is ready.
    ready: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = RepositoryEntry)]
pub(super) struct Entry {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    /// `READY` or `UNAVAILABLE`.
    state: &'static str,
    /// Why it is not ready, or empty.
    reason: String,
}

/// Triton's client sends no body where it has nothing to say.
fn or_empty(Bytes { bytes, limits }: &Bytes) -> Result<Body, Error> {
    Body::from_bytes(if bytes.trim_ascii().is_empty() { b"{}" } else { bytes }, *limits)
}

/// The models, each with its state.
#[utoipa::path(post, path = "/v2/repository/index", tag = "KServe", request_body = Option<IndexBody>, responses(
    (status = 200, description = "The served model, then the others of --model-repository", body = [Entry]),
))]
pub(super) async fn index(
    service: Service,
    Extension(model): Extension<Model>,
    bytes: Bytes,
) -> Result<Json<Vec<Entry>>, Error> {
    let IndexBody { ready } = or_empty(&bytes)?.parse()?;
    let entry = |name, version, hindrance: Option<String>| {
        let state = if hindrance.is_some() { "UNAVAILABLE" } else { "READY" };
        Entry { name, version, state, reason: hindrance.unwrap_or_default() }
    };
    let own = entry(model.name, Some(model.version), service.engine.unready_reason().map(Into::into));
    let elsewhere = |name| format!("{ONE_MODEL}; start another with --model-name {name}");
    let others = model.others.iter().map(|name| entry(name.clone(), None, Some(elsewhere(name))));
    Ok(Json([own].into_iter().chain(others).filter(|it| ready != Some(true) || it.reason.is_empty()).collect()))
}

/// Succeeds for the model that is loaded. No other can be.
#[utoipa::path(post, path = "/v2/repository/models/{name}/load", tag = "KServe", params(("name" = String, Path)), responses(
    (status = 200, description = "It is loaded already"),
))]
pub(super) fn load(model: &Model, name: &str, bytes: &Bytes) -> Result<(), Error> {
    if model.check(name).is_err() {
        let reason = format!("`{name:.200}` cannot be loaded: {ONE_MODEL}, and this one has `{}`", model.name);
        return Err(Error::malformed(format!("{reason}; start another server for it")));
    }
    match or_empty(bytes)?.section("parameters")?.is_some_and(|it| !it.into_fields().is_empty()) {
        true => Err(Error::invalid("parameters", format!("cannot replace the model's config or files: {ONE_MODEL}"))),
        false => Ok(()),
    }
}

/// Always refused: a server has one model for as long as it runs.
#[utoipa::path(post, path = "/v2/repository/models/{name}/unload", tag = "KServe", params(("name" = String, Path)), responses(
))]
pub(super) fn unload(model: &Model, name: &str) -> Result<(), Error> {
    model.check(name)?;
    Err(Error::malformed(format!("`{}` cannot be unloaded: {ONE_MODEL}; stop the server instead", model.name)))
}
