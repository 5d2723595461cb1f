//! A hub model's files, all from one commit, in the cache that Hugging Face's own libraries use.

mod client;
mod download;
mod hashes;
mod options;
mod retry;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo, RepoType};
use penstock_model::{Modules, WeightFiles};
use penstock_protocol::LoadError;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use tempfile::TempDir;

use self::client::{Client, Failure};
use self::download::{Commit, in_parallel};
pub use self::options::HubOptions;
use self::retry::{retrying, retrying_briefly};
use crate::folder::some_of;
use crate::{ADAPTER_CONFIG, CONFIG, Options, Place, disk};

/// How long a cached commit waits for its listing if it was asked for by its hash, so that there can be no newer one.
const PATIENCE_WHEN_PINNED: Duration = Duration::from_secs(1);
/// How long `huggingface_hub` waits for an answer that did not come in time before.
const PATIENCE_ON_RETRY: Duration = Duration::from_secs(60);

/// One revision of one repository.
struct Hub {
    client: Client,
    id: String,
    repo: Repo,
    cache: Cache,
    options: HubOptions,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    pipeline_tag: Option<String>,
    /// A mirror that serves only files gives none, and is asked for each.
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    #[serde(rename = "blobId")]
    blob_id: Option<String>,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    sha256: Option<String>,
}

/// Weights that are still to be downloaded.
pub(crate) struct Pending {
    commit: Commit,
    files: WeightFiles,
    /// Shards that lie beside a whole file, and are needed to tell whether they differ from it.
    rivals: Vec<String>,
    headers: Option<TempDir>,
}

fn is_in(folder: &Path, file: &str) -> bool {
    folder.join(file).exists()
}

pub(crate) fn fetch(id: &str, revision: &str, options: &Options) -> Result<Place, LoadError> {
    if revision.split('/').any(|piece| ["", ".", ".."].contains(&piece)) {
        return Err(LoadError::new(
            format!("{revision:?} is no revision"),
            "Give --revision a branch, a tag or a commit.",
        ));
    }
    let repo = Repo::with_revision(id.to_owned(), RepoType::Model, revision.to_owned());
    let cache = options.hub.cache_for(&repo);
    let cached = cached(&cache, &repo, options);
    if options.hub.offline {
        let cause = format!(
            "{id} ({revision}) is no folder here and is not whole in {}, and the hub is off",
            cache.path().display()
        );
        let commit = cached.as_ref().and_then(|place| place.sha.as_ref());
        commit.inspect(|sha| tracing::info!("the hub is off, so the cached copy of {id} is served, commit {sha}"));
        return cached.ok_or(LoadError::new(
            cause,
            "Unset HF_HUB_OFFLINE to download it, or point --huggingface-hub-cache at its cache.",
        ));
    }
    let client = Client::new(&options.hub).map_err(|failure| {
        let remedy = "Check the system's certificates, and HF_HUB_USER_AGENT_ORIGIN.";
        LoadError::new(format!("cannot reach for the hub: {failure}"), remedy)
    })?;
    let hub = Hub { client, id: id.to_owned(), repo, cache, options: options.hub.clone() };
    let Some(cached) = cached else {
        let listing =
            retrying(id, |failures| hub.listing(hub.patience(*failures))).map_err(hub.explain("the model"))?;
        return fetch_all_but_weights(hub, listing, options);
    };
    refresh(hub, cached, options)
}

/// The hub's commit, for a revision that is in the cache. As in `huggingface_hub`, the `cached` one stands in if the
/// hub cannot be asked, but not if a newer one is there and fails to come.
fn refresh(hub: Hub, cached: Place, options: &Options) -> Result<Place, LoadError> {
    let old = cached.sha.clone().unwrap_or_default();
    let listing = match hub.repo.revision() == old {
        true => hub.listing(PATIENCE_WHEN_PINNED),
        false => retrying_briefly(&hub.id, || hub.listing(hub.patience(0))),
    };
    let listing = listing.and_then(|listing| {
        // A gated model is listed to anyone, so a missing token shows only once a file is asked for.
        let file = if is_in(&cached.folder, CONFIG) { CONFIG } else { ADAPTER_CONFIG };
        let asked =
            (listing.sha != old).then(|| hub.client.metadata(hub.file_url(&listing.sha, file), hub.patience(0)));
        match asked {
            Some(Err(failure)) if failure.status().is_some_and(|it| [401, 403].contains(&it.as_u16())) => Err(failure),
            _ => Ok(listing),
        }
    });
    let stand_in = |error: LoadError| {
        tracing::warn!("{}; the cached copy is served, commit {old}, which may be out of date", error.cause);
        Ok(cached)
    };
    match listing.map_err(hub.explain("the model")) {
        Err(error) => stand_in(error),
        Ok(listing) if listing.sha == old => fetch_all_but_weights(hub, listing, options).or_else(stand_in),
        Ok(listing) => fetch_all_but_weights(hub, listing, options).map_err(|LoadError { cause, remedy }| {
            LoadError::new(
                cause,
                format!("{remedy}\nThe cache has an earlier commit, which `--revision {old}` serves."),
            )
        }),
    }
}

/// The revision's snapshot, if it has its config and all its weights.
fn cached(cache: &Cache, repo: &Repo, options: &Options) -> Option<Place> {
    let named = std::fs::read_to_string(cache.path().join(repo.folder_name()).join("refs").join(repo.revision()));
    let sha = named.as_deref().map_or(repo.revision(), str::trim).to_owned();
    let folder = cache.repo(repo.clone()).pointer_path(&sha);
    let has_all = |entries| {
        WeightFiles::in_folder(&folder, entries).is_ok_and(|files| files.parts.iter().all(|it| is_in(&folder, it)))
    };
    let is_model = is_in(&folder, CONFIG) && (options.weights.is_some() || has_all(WeightFiles::MODEL));
    let is_whole = is_model || is_in(&folder, ADAPTER_CONFIG) && has_all(WeightFiles::ADAPTER);
    is_whole.then(|| Place { folder, sha: Some(sha), ..Place::default() })
}

fn fetch_all_but_weights(hub: Hub, listing: Listing, options: &Options) -> Result<Place, LoadError> {
    let listed: Option<BTreeSet<String>> =
        listing.siblings.as_ref().map(|files| files.iter().map(|it| it.rfilename.clone()).collect());
    let folder = hub.cache.repo(hub.repo.clone()).pointer_path(&listing.sha);
    let commit = Commit { hub, sha: listing.sha.clone(), folder, listed: listing.siblings };
    let unanswered = RefCell::new(Vec::new());
    let has = |file: &str| match &listed {
        Some(listed) => listed.contains(file),
        None if is_in(&commit.folder, file) => true,
        None => commit
            .metadata(file)
            .map_err(|failure| {
                let is_absent = failure.status() == Some(StatusCode::NOT_FOUND);
                unanswered.borrow_mut().extend((!is_absent).then(|| commit.hub.explain(file)(failure)));
            })
            .is_ok(),
    };
    let first_of = |entries: &'static [&'static str]| entries.iter().copied().find(|entry| has(entry));
    let mut small: Vec<&str> = [CONFIG, ADAPTER_CONFIG, "generation_config.json", Modules::FILE]
        .into_iter()
        .filter(|file| has(file))
        .collect();
    let (is_model, is_adapter) = (small.contains(&CONFIG), small.contains(&ADAPTER_CONFIG));
    let entry = (is_model && options.weights.is_none()).then(|| first_of(WeightFiles::MODEL));
    small.extend((options.text_files)(&has));
    small.extend(is_adapter.then(|| first_of(WeightFiles::ADAPTER)).flatten());
    small.extend(entry.flatten().filter(|entry| entry.ends_with(".json")));
    let rival_index = entry.flatten().and_then(WeightFiles::rival_index).filter(|index| has(index));
    small.extend(rival_index);
    LoadError::all(unanswered.take())?;
    if !is_adapter && (!is_model || entry == Some(None)) {
        let lacks = if is_model { format!("weights ({})", WeightFiles::MODEL.join(", ")) } else { CONFIG.to_owned() };
        let holds = listed.map_or(String::new(), |listed| format!(". It holds {}", some_of(listed)));
        let remedy =
            "Name a repository that `save_pretrained` wrote: GGUF, ONNX, TensorFlow and Flax files are not read.";
        return Err(LoadError::new(format!("{} has no {lacks}{holds}", commit.hub.id), remedy));
    }
    commit.fetch(&small)?;
    // What is wrong with the list is told when the model is opened, if it is one that has modules.
    if let Ok(Some(modules)) = Modules::read(&commit.folder) {
        let files = module_files(&modules, has);
        LoadError::all(unanswered.take())?;
        commit.fetch(&files.iter().map(String::as_str).collect::<Vec<_>>())?;
    }

    let mut place = Place {
        folder: commit.folder.clone(),
        sha: Some(listing.sha),
        pipeline_tag: listing.pipeline_tag,
        ..Place::default()
    };
    let files = entry.flatten().map(|entry| WeightFiles::from_entry(&commit.folder, entry)).transpose()?;
    let rivals = rival_index.and_then(|index| WeightFiles::from_entry(&commit.folder, index).ok());
    let is_rival = |part: &String| Some(part.as_str()) != entry.flatten() && has(part);
    let rivals: Vec<String> = rivals.into_iter().flat_map(|files| files.parts).filter(is_rival).collect();
    LoadError::all(unanswered.take())?;
    match files.filter(|files| !files.parts.iter().chain(&rivals).all(|part| is_in(&commit.folder, part))) {
        Some(files) => place.pending = Some(Pending::new(commit, files, rivals)?),
        None => commit.hub.remember(&commit.sha),
    }
    Ok(place)
}

/// Of the files that a repository `has`, those that sentence-transformers saved beside the encoder's.
fn module_files(modules: &Modules, has: impl Fn(&str) -> bool) -> Vec<String> {
    let first_of = |folder: &str, names: &[&str]| names.iter().map(|name| format!("{folder}{name}")).find(|it| has(it));
    let folders = modules.later_folders().map(|folder| format!("{folder}/"));
    let own = folders.flat_map(|folder| [first_of(&folder, &[CONFIG]), first_of(&folder, WeightFiles::MODEL)]);
    own.chain([first_of("", &[Modules::SETTINGS]), first_of("", Modules::ENCODER_SETTINGS)]).flatten().collect()
}

impl Pending {
    fn new(commit: Commit, files: WeightFiles, rivals: Vec<String>) -> Result<Self, LoadError> {
        let headers_tell_all = files.entry.contains("safetensors") && rivals.is_empty();
        let headers = headers_tell_all.then(disk::scratch).and_then(Result::ok);
        if let Some(folder) = headers.as_ref().map(TempDir::path) {
            let copied = |file: &str| {
                std::fs::copy(commit.folder.join(file), folder.join(file)).map(drop).map_err(Failure::Disk)
            };
            let index = Some(files.entry).filter(|entry| entry.ends_with(".json"));
            index.map_or(Ok(()), |index| copied(index).map_err(commit.hub.explain(index)))?;
            in_parallel(&files.parts, |part| {
                commit.fetch_header(part, &folder.join(part)).map_err(commit.hub.explain(part))
            })?;
        }
        Ok(Self { commit, files, rivals, headers })
    }

    pub(crate) fn entry(&self) -> &'static str {
        self.files.entry
    }

    /// For weights beside an adapter that has another base. The commit is whole without them.
    pub(crate) fn skip(self) {
        self.commit.hub.remember(&self.commit.sha);
    }

    pub(crate) fn headers(&self) -> Option<&Path> {
        self.headers.as_ref().map(TempDir::path)
    }

    pub(crate) fn download(self) -> Result<(), LoadError> {
        drop(self.headers);
        self.commit.fetch(&self.files.parts.iter().chain(&self.rivals).map(String::as_str).collect::<Vec<_>>())?;
        self.commit.hub.remember(&self.commit.sha);
        Ok(())
    }
}

impl Hub {
    fn folder(&self) -> PathBuf {
        self.cache.path().join(self.repo.folder_name())
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        self.client.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    /// How long to wait for word of a commit or a file, after so many `failures`.
    fn patience(&self, failures: u32) -> Duration {
        if failures == 0 { self.options.etag_timeout } else { self.options.etag_timeout.max(PATIENCE_ON_RETRY) }
    }

    fn listing(&self, limit: Duration) -> Result<Listing, Failure> {
        let revision = self.repo.revision();
        let mut url =
            self.client.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        // This has each file listed with its hash.
        url.set_query(Some("blobs=true"));
        let listing = match self.client.get(url, limit) {
            Err(failure) if failure.status() == Some(StatusCode::NOT_FOUND) => {
                let commit_of =
                    |file: &str| self.client.metadata(self.file_url(revision, file), limit).map(|it| it.commit);
                let sha = commit_of(CONFIG).or_else(|failure| commit_of(ADAPTER_CONFIG).or(Err(failure)))?;
                Listing { sha: sha.unwrap_or_default(), pipeline_tag: None, siblings: None }
            }
            reply => reply?.json().map_err(|error| Failure::transfer(&error))?,
        };
        // It becomes a folder's name.
        let is_plain = !listing.sha.is_empty() && listing.sha.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if is_plain { Ok(listing) } else { Err(Failure::Transfer("its answer names no commit".into())) }
    }

    /// Notes, once all its files are there, that the revision means the commit `sha`.
    fn remember(&self, sha: &str) {
        let (revision, refs) = (self.repo.revision(), self.folder().join("refs"));
        // Rewriting it would leave it empty for a moment, under the eyes of other processes.
        if revision != sha && !std::fs::read_to_string(refs.join(revision)).is_ok_and(|old| old == sha) {
            // A cache that is mounted read-only still serves.
            _ = self.cache.repo(self.repo.clone()).create_ref(sha);
        }
    }

    /// For a failure to get `what`.
    fn explain<'a>(&'a self, what: &'a str) -> impl Fn(Failure) -> LoadError + 'a {
        move |failure| {
            let (id, host) = (&self.id, self.client.endpoint.host_str().unwrap_or_default());
            let or_folder = format!("If {id} is meant as a folder, it does not exist here.");
            let remedy = match (failure.status().map(|status| status.as_u16()), self.client.has_token()) {
                (Some(401 | 403), _) if self.options.withholds_token => format!(
                    "Check the id. A private or gated model needs a token: unset HF_HUB_DISABLE_IMPLICIT_TOKEN, and set HF_TOKEN. {or_folder}"
                ),
                (Some(429), _) => "Start again later. The hub's limits are higher with a token in HF_TOKEN.".into(),
                _ if matches!(failure, Failure::Damaged { .. }) => {
                    "It was not kept. Start again; if it is damaged again, check HF_ENDPOINT, any proxy, and the disk."
                        .into()
                }
                (Some(401 | 403), false) => {
                    format!("Check the id. A private or gated model needs a token: set HF_TOKEN. {or_folder}")
                }
                (Some(401 | 403), true) => format!(
                    "Check the id, and that the token in HF_TOKEN is valid and may read it; a gated model's terms must be accepted first. {or_folder}"
                ),
                (Some(404), _) if what != "the model" => {
                    "The repository is incomplete: upload the file, or choose another --revision.".into()
                }
                (Some(404), _) => {
                    format!("Check the id and --revision; a private model also needs a token in HF_TOKEN. {or_folder}")
                }
                _ if matches!(failure, Failure::Disk(_)) => {
                    format!("Check that {} can be written to, and has room.", self.cache.path().display())
                }
                _ => format!("Check the network and HF_ENDPOINT, and start again: downloads resume. {or_folder}"),
            };
            LoadError::new(format!("cannot get {what} ({id}, {}) from {host}: {failure}", self.repo.revision()), remedy)
        }
    }
}
