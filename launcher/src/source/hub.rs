//! A hub model's files, in the cache that Hugging Face's own libraries use.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use hf_hub::api::tokio::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::ProgressBar;
use penstock_protocol::LoadError;
use penstock_shard::{Config, Model, WeightFiles};
use serde::Deserialize;

use crate::flags::ModelFlags;

/// Fetched if the model has them.
const SMALL_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
/// How long a model that is in the cache waits to hear whether the hub has a newer one.
const PATIENCE_WHEN_CACHED: Duration = Duration::from_secs(1);

pub struct Snapshot {
    pub folder: PathBuf,
    pub sha: String,
    pub pipeline_tag: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    pipeline_tag: Option<String>,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub async fn fetch(id: &str, flags: &ModelFlags) -> Result<Snapshot, LoadError> {
    let directory = variable("HF_HUB_CACHE").map(PathBuf::from).or(flags.huggingface_hub_cache.clone());
    let cache = directory.map_or_else(Cache::from_env, Cache::new);
    let at = |revision: &str| Repo::with_revision(id.to_owned(), RepoType::Model, revision.to_owned());
    let revision = flags.revision.as_deref().unwrap_or("main");
    let cached = cache.repo(at(revision)).get("config.json").and_then(|config| {
        let folder = config.parent()?.to_owned();
        let sha = folder.file_name()?.to_str()?.to_owned();
        WeightFiles::ENTRIES.iter().any(|entry| folder.join(entry).exists()).then_some(Snapshot {
            folder,
            sha,
            pipeline_tag: None,
        })
    });
    let failed = |error: ApiError| {
        LoadError::new(
            format!("cannot get {id} ({revision}) from the hub: {error}"),
            "Check the id, the network and HF_TOKEN.",
        )
    };
    if variable("HF_HUB_OFFLINE").is_some_and(|value| value != "0") {
        let remedy = "Unset HF_HUB_OFFLINE to download it.";
        return cached.ok_or_else(|| LoadError::new(format!("{id} is not in {}", cache.path().display()), remedy));
    }

    let token = ["HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(variable);
    let api =
        ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_token(token.or(Cache::from_env().token()));
    let api = api.build().map_err(failed)?;
    let patience = if cached.is_some() { PATIENCE_WHEN_CACHED } else { Duration::from_secs(600) };
    let listing = async {
        api.repo(at(revision)).info_request().timeout(patience).send().await?.error_for_status()?.json().await
    };
    let listing: Listing = match (listing.await, cached) {
        (Ok(listing), _) => listing,
        (Err(error), Some(cached)) => {
            tracing::warn!("the hub did not say whether {id} has changed ({error}), so the cached copy is served");
            return Ok(cached);
        }
        (Err(error), None) => return Err(failed(error.into())),
    };

    let (repo, folder) = (api.repo(at(&listing.sha)), cache.repo(at(revision)).pointer_path(&listing.sha));
    let listed: HashSet<&str> = listing.siblings.iter().map(|file| file.rfilename.as_str()).collect();
    let get = async |file: &str| {
        if folder.join(file).exists() { Ok(()) } else { download(&repo, file).await.map_err(failed) }
    };
    for file in SMALL_FILES.iter().filter(|file| listed.contains(**file)) {
        get(file).await?;
    }
    Model::check_config(&Config::read(&folder.join("config.json"))?)?;
    if flags.weights_cache_override.is_none() {
        let entry = WeightFiles::ENTRIES.iter().find(|entry| listed.contains(**entry));
        let entry = entry.ok_or_else(|| WeightFiles::missing_from(id))?;
        get(entry).await?;
        for part in WeightFiles::from_entry(&folder, entry)?.parts {
            get(&part).await?;
        }
    }
    // A cache that is mounted read-only still serves.
    _ = cache.repo(at(revision)).create_ref(&listing.sha);
    Ok(Snapshot { folder, sha: listing.sha, pipeline_tag: listing.pipeline_tag })
}

async fn download(repo: &ApiRepo, file: &str) -> Result<(), ApiError> {
    tracing::info!("downloading {file}");
    loop {
        match repo.download_with_progress(file, ProgressBar::new(0)).await {
            Err(ApiError::LockAcquisition(_)) => {
                tracing::info!("waiting for another process that is downloading {file}")
            }
            other => return other.map(drop),
        }
    }
}
