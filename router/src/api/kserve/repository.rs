//! The model's name and version, and the repository that it is in.

use std::path::Path;
use std::sync::Arc;

use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::routing::{Models, Purpose};
use crate::error::{Error, Rejection};
use crate::http::{Body, Bytes};
use crate::registry::{Registry, ServedModel};
use crate::service::Service;

/// The names that the example clients of TensorRT-LLM's and vLLM's back ends have written into them.
const STOCK_NAMES: [&str; 2] = ["ensemble", "vllm_model"];
const FIXED: &str = "a server is given its models when it starts";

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
    pub(super) served: Arc<ServedModel>,
    /// If so, `served` is its base.
    is_adapter: bool,
}

/// The served models, as the /v2 routes name them.
pub(crate) struct Catalog {
    models: Vec<Model>,
    others: Vec<String>,
}

impl Model {
    fn new(served: &Arc<ServedModel>) -> Self {
        let id = &served.id;
        let (name, version) = if Path::new(id).exists() { named_by_path(id) } else { (id.clone(), None) };
        Self { name, version: version.unwrap_or_else(|| "1".into()), served: served.clone(), is_adapter: false }
    }

    pub(super) async fn service(&self, models: &Models) -> Result<Service, Error> {
        let name = if self.is_adapter { &self.name } else { self.served.name() };
        models.route(Some(name), Purpose::Any).await
    }
}

impl Catalog {
    pub(crate) fn new(registry: &Registry, Repository { name, version, others }: Repository) -> Arc<Self> {
        let mut models: Vec<Model> = registry.models().iter().map(Model::new).collect();
        if let [only] = &mut models[..] {
            only.name = name.unwrap_or(only.name.clone());
            only.version = version.unwrap_or(only.version.clone());
        } else {
            // Two folders may end alike, and the names that the models were given are distinct.
            let short: Vec<String> = models.iter().map(|model| model.name.clone()).collect();
            for model in &mut models {
                let is_shared = short.iter().filter(|name| **name == model.name).count() > 1;
                if is_shared || model.served.name() != model.served.id {
                    model.name = model.served.name().into();
                }
            }
        }
        Arc::new(Self { models, others })
    }

    /// The model that has this name, or else the only one that it may stand for.
    fn named(&self, name: &str) -> Option<&Model> {
        let is_stock = STOCK_NAMES.contains(&name) && !self.others.iter().any(|other| other == name);
        let is_alias = |it: &&Model| is_stock || it.served.id == name || it.name.rsplit('/').next() == Some(name);
        let mut by_alias = self.models.iter().filter(is_alias);
        let by_name = self.models.iter().find(|it| it.name == name || it.served.names.iter().any(|own| own == name));
        by_name.or_else(|| by_alias.next().filter(|_| by_alias.next().is_none()))
    }

    /// The model of a `NAME` or `NAME/versions/N`.
    pub(super) fn find(&self, models: &Models, asked: &str) -> Result<Model, Error> {
        let (name, version) = without_version(asked);
        let reason = match (self.named(name).filter(|model| models.may_use(&model.served)), &self.models[..], version) {
            (Some(model), _, Some(version)) if version != model.version => {
                format!("this server has version {} of `{}`, not version {version:.40}", model.version, model.name)
            }
            (Some(model), ..) => return Ok(model.clone()),
            (None, [only], _) if models.may_use(&only.served) => {
                format!("this server has the model `{}`, not `{name:.200}`; --model-name renames it", only.name)
            }
            (None, ..) => return Err(models.unknown(name)),
        };
        Err(Rejection::UnknownModel.because(reason))
    }

    /// The same, or the adapter of that name.
    pub(super) async fn find_any(&self, models: &Models, asked: &str) -> Result<Model, Error> {
        let (name, version) = without_version(asked);
        let base = models.base_of(Some(name).filter(|_| version.is_none_or(|it| it == "1"))).await?;
        match base.filter(|_| self.models.iter().all(|model| model.name != name)) {
            Some(base) => Ok(Model { name: name.into(), version: "1".into(), served: base.clone(), is_adapter: true }),
            None => self.find(models, asked),
        }
    }

    /// The same, under the name that the request gave, and with its service.
    pub(super) async fn called(&self, models: &Models, asked: &str) -> Result<(Service, Model), Error> {
        let (name, version) = without_version(asked);
        // The body may have a `lora_name`.
        if let Some(base) = self.named(name).filter(|base| version.is_none_or(|it| it == base.version))
            && let Some(service) = models.route_to_adapters(&base.served).await?
        {
            return Ok((service, Model { name: name.into(), ..base.clone() }));
        }
        let model = Model { name: name.into(), ..self.find_any(models, asked).await? };
        Ok((model.service(models).await?, model))
    }

    /// Like OpenAI's `model`, the name in a text route is often a guess that the client cannot check, and is routed in
    /// the same way. One that the server knows is no guess.
    pub(super) async fn guessed(&self, models: &Models, asked: &str) -> Result<(Service, Model), Error> {
        let (name, _) = without_version(asked);
        let is_known = self.named(name).is_some() || self.others.iter().any(|other| other == name);
        if is_known || models.base_of(Some(name)).await?.is_some() {
            return self.called(models, asked).await;
        }
        let service = models.route(Some(name), Purpose::Generate).await?;
        let model = self.find(models, &service.names[0])?;
        Ok((service, model))
    }
}

fn without_version(asked: &str) -> (&str, Option<&str>) {
    asked.rsplit_once("/versions/").map_or((asked, None), |(name, version)| (name, Some(version)))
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
    (status = 200, description = "The served models, then the others of --model-repository", body = [Entry]),
))]
pub(super) async fn index(
    models: Models,
    Extension(catalog): Extension<Arc<Catalog>>,
    bytes: Bytes,
) -> Result<Json<Vec<Entry>>, Error> {
    let IndexBody { ready } = or_empty(&bytes)?.parse()?;
    let entry = |name, version, hindrance: Option<String>| {
        let state = if hindrance.is_some() { "UNAVAILABLE" } else { "READY" };
        Entry { name, version, state, reason: hindrance.unwrap_or_default() }
    };
    let own = catalog.models.iter().filter(|model| models.may_use(&model.served)).cloned();
    let own = own.map(|it| entry(it.name, Some(it.version), it.served.unready_reason()));
    let elsewhere = |name| format!("{FIXED}; start another with --model-name {name}");
    let others = catalog.others.iter().filter(|name| models.may_use_name(name));
    let others = others.map(|name| entry(name.clone(), None, Some(elsewhere(name))));
    Ok(Json(own.chain(others).filter(|it| ready != Some(true) || it.reason.is_empty()).collect()))
}

/// Loads one of the server's models, if it is not loaded.
#[utoipa::path(post, path = "/v2/repository/models/{name}/load", tag = "KServe", params(("name" = String, Path)), responses(
    (status = 200, description = "It is loaded"),
))]
pub(super) async fn load(catalog: &Catalog, models: &Models, name: &str, bytes: Bytes) -> Result<(), Error> {
    let unknown = |error| Error::malformed(format!("`{name:.200}` cannot be loaded, since {FIXED}: {error}"));
    let model = catalog.find(models, name).map_err(unknown)?;
    if or_empty(&bytes)?.section("parameters")?.is_some_and(|it| !it.into_fields().is_empty()) {
        return Err(Error::invalid("parameters", format!("cannot replace the model's config or files: {FIXED}")));
    }
    drop(bytes);
    model.served.load().await
}

/// Always refused: the server unloads a model by itself, as `--unload-after` says.
#[utoipa::path(post, path = "/v2/repository/models/{name}/unload", tag = "KServe", params(("name" = String, Path)), responses(
))]
pub(super) fn unload(model: &Model) -> Result<(), Error> {
    Err(Error::malformed(format!("`{}` cannot be unloaded by a client: {FIXED}; see --unload-after", model.name)))
}
