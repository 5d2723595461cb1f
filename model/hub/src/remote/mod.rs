//! A hub model's files, all from one commit, in the cache that Hugging Face's own libraries use.

mod client;
mod download;
mod failure;
mod hashes;
mod options;
mod pending;
mod repo;
mod retry;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use hf_hub::{Cache, Repo, RepoType};
use penstock_model::{ADAPTER_CONFIG, CONFIG, Modules, WeightFiles, manifest};
use penstock_protocol::LoadError;
use reqwest::StatusCode;

use self::client::Client;
use self::download::Commit;
pub use self::options::HubOptions;
pub(crate) use self::pending::PendingWeights;
use self::repo::{Hub, Listing, is_in};
use self::retry::{retrying, retrying_briefly};
use crate::folder::{gguf_models, some_of};
use crate::gguf::{self, Choice};
use crate::mmproj::{self, Mmproj};
use crate::options::Options;

/// How long a cached commit waits for its listing if it was asked for by its hash, so that there can be no newer one.
const TIMEOUT_WHEN_PINNED: Duration = Duration::from_secs(1);

/// One commit's folder in the cache.
pub(crate) struct Snapshot {
    pub(crate) folder: PathBuf,
    pub(crate) gguf: Option<Choice>,
    pub(crate) sha: String,
    pub(crate) pipeline_tag: Option<String>,
    pub(crate) pending: Option<PendingWeights>,
}

/// `wanted` chooses among GGUF files.
pub(crate) fn fetch(id: &str, wanted: Option<&str>, revision: &str, options: &Options) -> Result<Snapshot, LoadError> {
    if revision.split('/').any(|piece| ["", ".", ".."].contains(&piece)) {
        return Err(LoadError::new(
            format!("{revision:?} is no revision"),
            "Give --revision a branch, a tag or a commit.",
        ));
    }
    let repo = Repo::with_revision(id.to_owned(), RepoType::Model, revision.to_owned());
    let cache = options.hub.cache_for(&repo);
    let cached = cached(id, &cache, &repo, wanted, options);
    if options.hub.offline {
        cached
            .iter()
            .for_each(|it| tracing::info!("the hub is off, so the cached copy of {id} is served, commit {}", it.sha));
        return cached.map_err(|files| {
            let (cache, choice) = (cache.path().display(), wanted.map_or(String::new(), |it| format!(":{it}")));
            let has = if files.is_empty() { String::new() } else { format!(". The cache has {}", gguf::list(&files)) };
            LoadError::new(
                format!(
                    "{id}{choice} ({revision}) is no folder here and is not whole in {cache}, and the hub is off{has}"
                ),
                "Unset HF_HUB_OFFLINE to download it, or point --huggingface-hub-cache at its cache.",
            )
        });
    }
    let client = Client::new(&options.hub).map_err(|failure| {
        let remedy = "Check the system's certificates, and HF_HUB_USER_AGENT_ORIGIN.";
        LoadError::new(format!("cannot reach for the hub: {failure}"), remedy)
    })?;
    let hub = Hub { client, id: id.to_owned(), wanted: wanted.map(str::to_owned), repo, cache };
    let Ok(cached) = cached else {
        let listing =
            retrying(id, |failures| hub.listing(hub.timeout_after(*failures))).map_err(hub.explain("the model"))?;
        return fetch_all_but_weights(hub, listing, options);
    };
    refresh(hub, cached, options)
}

/// The hub's commit, for a revision that is in the cache. As in `huggingface_hub`, the `cached` one stands in if the
/// hub cannot be asked, but not if a newer one is there and fails to come.
fn refresh(hub: Hub, cached: Snapshot, options: &Options) -> Result<Snapshot, LoadError> {
    let old = cached.sha.clone();
    let listing = match hub.repo.revision() == old {
        true => hub.listing(TIMEOUT_WHEN_PINNED),
        false => retrying_briefly(&hub.id, || hub.listing(hub.timeout_after(0))),
    };
    let listing = listing.and_then(|listing| {
        // A gated model is listed to anyone, so a missing token shows only once a file is asked for.
        let file = if is_in(&cached.folder, CONFIG) { CONFIG } else { ADAPTER_CONFIG };
        let file = cached.gguf.as_ref().map_or(file, |choice| &choice.file);
        let asked =
            (listing.sha != old).then(|| hub.client.metadata(hub.file_url(&listing.sha, file), hub.timeout_after(0)));
        match asked {
            Some(Err(failure)) if failure.status().is_some_and(|it| [401, 403].contains(&it.as_u16())) => Err(failure),
            _ => Ok(listing),
        }
    });
    let fall_back = |error: LoadError| {
        tracing::warn!("{}; the cached copy is served, commit {old}, which may be out of date", error.cause);
        Ok(cached)
    };
    match listing.map_err(hub.explain("the model")) {
        Err(error) => fall_back(error),
        Ok(listing) if listing.sha == old => fetch_all_but_weights(hub, listing, options).or_else(fall_back),
        Ok(listing) => fetch_all_but_weights(hub, listing, options).map_err(|LoadError { cause, remedy }| {
            LoadError::new(
                cause,
                format!("{remedy}\nThe cache has an earlier commit, which `--revision {old}` serves."),
            )
        }),
    }
}

/// The revision's snapshot, if it has its config and all its weights, or the GGUF model that is wanted. Otherwise, the
/// GGUF models that it does have.
fn cached(
    id: &str,
    cache: &Cache,
    repo: &Repo,
    wanted: Option<&str>,
    options: &Options,
) -> Result<Snapshot, Vec<String>> {
    let named = std::fs::read_to_string(cache.path().join(repo.folder_name()).join("refs").join(repo.revision()));
    let sha = named.as_deref().map_or(repo.revision(), str::trim).to_owned();
    let folder = cache.repo(repo.clone()).pointer_path(&sha);
    let has_all = |entries| {
        WeightFiles::in_folder(&folder, entries).is_ok_and(|files| files.parts.iter().all(|it| is_in(&folder, it)))
    };
    let is_model = is_in(&folder, CONFIG) && (options.weights.is_some() || has_all(WeightFiles::MODEL));
    let is_whole = is_model || is_in(&folder, ADAPTER_CONFIG) && has_all(WeightFiles::ADAPTER);
    let mut gguf = None;
    if wanted.is_some() || !is_whole {
        let mut models = gguf_models(&folder);
        models.retain(|model| gguf::parts(model).iter().all(|part| is_in(&folder, part)));
        gguf = Some(gguf::choose(id, &models, wanted).map_err(|_| models)?);
    }
    Ok(Snapshot { folder, gguf, sha, pipeline_tag: None, pending: None })
}

fn fetch_all_but_weights(hub: Hub, listing: Listing, options: &Options) -> Result<Snapshot, LoadError> {
    let listed: Option<BTreeSet<String>> =
        listing.siblings.as_ref().map(|files| files.iter().map(|it| it.rfilename.clone()).collect());
    let folder = hub.cache.repo(hub.repo.clone()).pointer_path(&listing.sha);
    let commit = Commit { hub, sha: listing.sha.clone(), folder, listed: listing.siblings };
    let gguf_models = gguf::models(listed.iter().flatten());
    if commit.hub.wanted.is_some() {
        return fetch_gguf_headers(commit, gguf_models, listing.pipeline_tag, options);
    }
    let unanswered = RefCell::new(Vec::new());
    let has = |file: &str| match &listed {
        Some(listed) => listed.contains(file),
        None if is_in(&commit.folder, file) => true,
        None => match commit.metadata(file) {
            Err(failure) if failure.status() != Some(StatusCode::NOT_FOUND) => {
                unanswered.borrow_mut().push(commit.hub.explain(file)(failure));
                false
            }
            answer => answer.is_ok(),
        },
    };
    let first_of = |entries: &'static [&'static str]| entries.iter().copied().find(|entry| has(entry));
    let mut small: Vec<&str> = manifest::CONFIGS.into_iter().filter(|file| has(file)).collect();
    let (is_model, is_adapter) = (small.contains(&CONFIG), small.contains(&ADAPTER_CONFIG));
    let entry = (is_model && options.weights.is_none()).then(|| first_of(WeightFiles::MODEL));
    small.extend((options.text_files)(&has));
    small.extend(is_adapter.then(|| first_of(WeightFiles::ADAPTER)).flatten());
    small.extend(entry.flatten().filter(|entry| entry.ends_with(".json")));
    let shard_index = entry.flatten().and_then(WeightFiles::shard_index).filter(|index| has(index));
    small.extend(shard_index);
    LoadError::all(unanswered.take())?;
    if !is_adapter && (!is_model || entry == Some(None)) {
        if !gguf_models.is_empty() {
            return fetch_gguf_headers(commit, gguf_models, listing.pipeline_tag, options);
        }
        let lacks = if is_model { format!("weights ({})", WeightFiles::MODEL.join(", ")) } else { CONFIG.to_owned() };
        let holds = listed.map_or(String::new(), |listed| format!(". It holds {}", some_of(listed)));
        let remedy = "Name a repository that `save_pretrained` wrote, or one of GGUF files: ONNX, TensorFlow and Flax \
                      files are not read.";
        return Err(LoadError::new(format!("{} has no {lacks}{holds}", commit.hub.id), remedy));
    }
    commit.fetch(&small)?;
    // What is wrong with the list is told when the model is opened, if it is one that has modules.
    if let Ok(Some(modules)) = Modules::read(&commit.folder) {
        let files = manifest::module_files(&modules, has);
        LoadError::all(unanswered.take())?;
        commit.fetch(&files.iter().map(String::as_str).collect::<Vec<_>>())?;
    }

    let (folder, pipeline_tag) = (commit.folder.clone(), listing.pipeline_tag);
    let mut snapshot = Snapshot { folder, gguf: None, sha: listing.sha, pipeline_tag, pending: None };
    let files = entry.flatten().map(|entry| WeightFiles::from_entry(&commit.folder, entry)).transpose()?;
    let other_shards = shard_index.and_then(|index| WeightFiles::from_entry(&commit.folder, index).ok());
    let is_other_shard = |part: &String| Some(part.as_str()) != entry.flatten() && has(part);
    let other_shards: Vec<String> =
        other_shards.into_iter().flat_map(|files| files.parts).filter(is_other_shard).collect();
    LoadError::all(unanswered.take())?;
    match files.filter(|files| !files.parts.iter().chain(&other_shards).all(|part| is_in(&commit.folder, part))) {
        Some(files) => snapshot.pending = Some(PendingWeights::new(commit, files, other_shards)?),
        None => commit.hub.remember(&commit.sha),
    }
    Ok(snapshot)
}

/// Chooses among the commit's GGUF `models`. Nothing else of the commit is needed, but for its vision tower.
fn fetch_gguf_headers(
    commit: Commit,
    mut models: Vec<String>,
    pipeline_tag: Option<String>,
    options: &Options,
) -> Result<Snapshot, LoadError> {
    let Hub { id, wanted, .. } = &commit.hub;
    if commit.listed.is_none() {
        models = gguf::models(wanted);
        if models.is_empty() {
            let cause = format!("the hub does not list the files of {id}, so none can be chosen by its type");
            return Err(LoadError::new(cause, format!("Name the file, as in `{id}:NAME.gguf`.")));
        }
    }
    let choice = gguf::choose(id, &models, wanted.as_deref())?;
    let (folder, sha, mut parts) = (commit.folder.clone(), commit.sha.clone(), gguf::parts(&choice.file));
    if let Mmproj::Beside = options.mmproj {
        let listed = Vec::from_iter(commit.listed.iter().flatten().map(|file| file.rfilename.clone()));
        parts.extend(mmproj::choose(&listed, &choice.file).cloned());
    }
    let pending = PendingWeights::of_gguf(commit, parts)?;
    Ok(Snapshot { folder, gguf: Some(choice), sha, pipeline_tag, pending })
}
