//! The variables that Hugging Face's libraries and TGI read.

use std::path::PathBuf;
use std::time::Duration;

use hf_hub::{Cache, Repo};
use penstock_protocol::LoadError;
use reqwest::Url;
use reqwest::header::HeaderValue;

pub struct HubOptions {
    /// Where to look for a model. One that is in none goes into the first.
    caches: Vec<PathBuf>,
    pub(super) offline: bool,
    pub(super) endpoint: Url,
    pub(super) authorization: Option<HeaderValue>,
    /// How long a connection may stay silent.
    pub(super) patience: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl HubOptions {
    /// `cache` is the flag that wins over the variables.
    pub fn from_env(cache: Option<PathBuf>) -> Result<Self, LoadError> {
        let user_cache =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or(std::env::home_dir().map(|home| home.join(".cache")));
        let home = variable("HF_HOME").map_or(user_cache.unwrap_or_default().join("huggingface"), PathBuf::from);
        // TGI's images have kept their models both in the volume itself and in its `hub`.
        let caches = match cache.or(variable("HF_HUB_CACHE").map(PathBuf::from)) {
            Some(cache) => vec![cache.clone(), cache.join("hub")],
            None => vec![home.join("hub"), home.clone()],
        };

        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint =
            Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
                LoadError::new(
                    "HF_ENDPOINT is no http or https address",
                    "Set it to one like https://huggingface.co, or unset it.",
                )
            })?;
        let token = ["HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(variable);
        let authorization = token.or_else(|| Cache::new(home.join("hub")).token()).map(|token| {
            let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                LoadError::new("the hub's token has a character that no token has", "Set HF_TOKEN again.")
            })?;
            header.set_sensitive(true);
            Ok(header)
        });
        let is_on = |name: &str| {
            variable(name).is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
        };
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u16>().ok()).unwrap_or(30);
        Ok(Self {
            caches,
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            endpoint,
            authorization: authorization.transpose()?,
            patience: Duration::from_secs(seconds.max(1).into()),
        })
    }

    pub(super) fn cache_for(&self, repo: &Repo) -> Cache {
        let has_it = |cache: &&PathBuf| cache.join(repo.folder_name()).join("snapshots").is_dir();
        Cache::new(self.caches.iter().find(has_it).unwrap_or(&self.caches[0]).clone())
    }
}
