//! One revision of a hub repository: its listing, its place in the cache, and the errors for requests to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo};
use penstock_model::{ADAPTER_CONFIG, CONFIG};
use penstock_protocol::LoadError;
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::client::Client;
use super::failure::Failure;
use crate::gguf::is_named_gguf;

/// How long `huggingface_hub` waits for an answer that did not come in time before.
const TIMEOUT_ON_RETRY: Duration = Duration::from_secs(60);

/// One revision of one repository.
pub(super) struct Hub {
    pub(super) client: Client,
    pub(super) id: String,
    /// The type or the name of the GGUF file that is asked for.
    pub(super) wanted: Option<String>,
    pub(super) repo: Repo,
    pub(super) cache: Cache,
}

#[derive(Deserialize)]
pub(super) struct Listing {
    pub(super) sha: String,
    pub(super) pipeline_tag: Option<String>,
    /// A mirror that serves only files gives none, and is asked for each.
    pub(super) siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
pub(super) struct Sibling {
    pub(super) rfilename: String,
    #[serde(rename = "blobId")]
    pub(super) blob_id: Option<String>,
    pub(super) lfs: Option<Lfs>,
}

#[derive(Deserialize)]
pub(super) struct Lfs {
    pub(super) sha256: Option<String>,
}

pub(super) fn is_in(folder: &Path, file: &str) -> bool {
    folder.join(file).exists()
}

impl Hub {
    pub(super) fn folder(&self) -> PathBuf {
        self.cache.path().join(self.repo.folder_name())
    }

    pub(super) fn file_url(&self, revision: &str, file: &str) -> Url {
        self.client.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    /// The timeout for a metadata request, after so many `failures`.
    pub(super) fn timeout_after(&self, failures: u32) -> Duration {
        self.client.options.etag_timeout.max(if failures == 0 { Duration::ZERO } else { TIMEOUT_ON_RETRY })
    }

    pub(super) fn listing(&self, limit: Duration) -> Result<Listing, Failure> {
        let revision = self.repo.revision();
        let mut url =
            self.client.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        // This has each file listed with its hash.
        url.set_query(Some("blobs=true"));
        let listing = match self.client.get(url, limit) {
            Err(failure) if failure.status() == Some(StatusCode::NOT_FOUND) => {
                let commit_of =
                    |file: &str| self.client.metadata(self.file_url(revision, file), limit).map(|it| it.commit);
                let file = self.wanted.as_deref().filter(|wanted| is_named_gguf(wanted)).unwrap_or(CONFIG);
                let sha = commit_of(file).or_else(|failure| commit_of(ADAPTER_CONFIG).or(Err(failure)))?;
                Listing { sha: sha.unwrap_or_default(), pipeline_tag: None, siblings: None }
            }
            reply => reply?.json().map_err(|error| Failure::transfer(&error))?,
        };
        // It becomes a folder's name.
        let is_plain = !listing.sha.is_empty() && listing.sha.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if is_plain { Ok(listing) } else { Err(Failure::Transfer("its answer names no commit".into())) }
    }

    /// Notes, once all its files are there, that the revision means the commit `sha`.
    pub(super) fn remember(&self, sha: &str) {
        let (revision, refs) = (self.repo.revision(), self.folder().join("refs"));
        // Rewriting it would leave it empty for a moment, under the eyes of other processes.
        if revision != sha && !std::fs::read_to_string(refs.join(revision)).is_ok_and(|old| old == sha) {
            // A cache that is mounted read-only still serves.
            _ = self.cache.repo(self.repo.clone()).create_ref(sha);
        }
    }

    /// Turns a failure to get `what` into an error with a remedy.
    pub(super) fn explain<'a>(&'a self, what: &'a str) -> impl Fn(Failure) -> LoadError + 'a {
        move |failure| {
            let (id, options) = (&self.id, &self.client.options);
            let or_folder = |remedy: &str| format!("{remedy} If {id} is meant as a folder, it does not exist here.");
            let remedy = match (&failure, failure.status().map(|status| status.as_u16())) {
                (_, Some(401 | 403)) if options.withholds_token => or_folder(
                    "Check the id. A private or gated model needs a token: unset HF_HUB_DISABLE_IMPLICIT_TOKEN, and \
                     set HF_TOKEN.",
                ),
                (_, Some(401 | 403)) if options.authorization.is_some() => or_folder(
                    "Check the id, and that the token in HF_TOKEN is valid and may read it; a gated model's terms \
                     must be accepted first.",
                ),
                (_, Some(401 | 403)) => {
                    or_folder("Check the id. A private or gated model needs a token: set HF_TOKEN.")
                }
                (_, Some(404)) if what != "the model" => {
                    "The repository is incomplete: upload the file, or choose another --revision.".into()
                }
                (_, Some(404)) => {
                    or_folder("Check the id and --revision; a private model also needs a token in HF_TOKEN.")
                }
                (_, Some(429)) => "Start again later. The hub's limits are higher with a token in HF_TOKEN.".into(),
                (Failure::Damaged { .. }, _) => {
                    "It was not kept. Start again; if it is damaged again, check HF_ENDPOINT, any proxy, and the disk."
                        .into()
                }
                (Failure::Disk(_), _) => {
                    format!("Check that {} can be written to, and has room.", self.cache.path().display())
                }
                _ => or_folder("Check the network and HF_ENDPOINT, and start again: downloads resume."),
            };
            let host = options.endpoint.host_str().unwrap_or_default();
            LoadError::new(format!("cannot get {what} ({id}, {}) from {host}: {failure}", self.repo.revision()), remedy)
        }
    }
}
