//! The variables that `huggingface_hub` and TGI read.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo};
use penstock_protocol::LoadError;
use reqwest::Url;
use reqwest::header::HeaderValue;

/// People write a huge timeout to mean none, and a clock cannot count that far ahead.
const LONGEST_TIMEOUT_SECONDS: f64 = 365.0 * 86_400.0;

#[derive(Clone)]
pub struct HubOptions {
    /// Where to look for a model. One that is in none goes into the first.
    caches: Vec<PathBuf>,
    pub(super) offline: bool,
    pub(super) endpoint: Url,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) withholds_token: bool,
    pub(super) user_agent: String,
    /// How long the hub may take to tell of a commit or a file.
    pub(super) etag_timeout: Duration,
    /// How long a download may stay silent.
    pub(super) download_timeout: Duration,
    pub(super) shows_progress: bool,
    pub(super) makes_links: bool,
}

/// The value of each variable.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
    }

    /// No shell has seen a value from a unit file, a Dockerfile or a manifest.
    fn expand(&self, path: &str) -> PathBuf {
        let home = || self.get("HOME").or_else(|| std::env::home_dir()?.into_os_string().into_string().ok());
        shellexpand::full_with_context_no_errors(path, home, self.0).into_owned().into()
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(|path| self.expand(&path))
    }

    fn timeout(&self, name: &str, default_seconds: f64) -> Result<Duration, LoadError> {
        match self.get(name).map_or(Ok(0.0), |seconds| seconds.parse::<f64>()) {
            Ok(0.0) => Ok(Duration::from_secs_f64(default_seconds)),
            Ok(seconds @ 0.0..) => Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT_SECONDS))),
            _ => {
                Err(LoadError::new(format!("{name} is no number of seconds"), "Set it to one such as 60, or unset it."))
            }
        }
    }

    fn token(&self, home: &Path) -> Option<String> {
        let file = self.path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        if let Some(profile) = self.get("HF_PROFILE") {
            let stored = penstock_files::read_text(&file.with_file_name("stored_tokens")).unwrap_or_default();
            let section =
                stored.lines().map(str::trim).skip_while(|line| *line != format!("[oauth-{profile}]")).skip(1);
            let mut fields = section.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
            return fields.find(|(name, _)| name.trim() == "hf_token").map(|(_, token)| token.trim().to_owned());
        }
        let saved = || Some(penstock_files::read_text(&file).ok()?.trim().to_owned()).filter(|token| !token.is_empty());
        ["HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
            .into_iter()
            .find_map(|name| self.get(name))
            .or_else(saved)
    }
}

impl HubOptions {
    /// `cache` is the flag that wins over the variables.
    pub fn from_env(cache: Option<PathBuf>) -> Result<Self, LoadError> {
        Self::new(cache, &Variables(&|name| std::env::var(name).ok()))
    }

    fn new(flag: Option<PathBuf>, variables: &Variables) -> Result<Self, LoadError> {
        let user_cache = variables.path("XDG_CACHE_HOME").unwrap_or_else(|| variables.expand("~/.cache"));
        let home = variables.path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));
        // The flag takes its default from the older variable, which must yield to the newer one.
        let flag = flag.filter(|flag| variables.get("HUGGINGFACE_HUB_CACHE").is_none_or(|it| *flag != Path::new(&it)));
        let named: Vec<PathBuf> = match flag {
            Some(flag) => vec![variables.expand(&flag.to_string_lossy())],
            None => ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].iter().filter_map(|name| variables.path(name)).collect(),
        };
        // TGI's images have kept their models both in the volume itself and in its `hub`.
        let caches = match named.is_empty() {
            true => vec![home.join("hub"), home.clone()],
            false => named.into_iter().flat_map(|cache| [cache.clone(), cache.join("hub")]).collect(),
        };

        let endpoint = variables.get("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = Url::parse(endpoint.trim_end_matches('/')).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
            let remedy = "Set it to one like https://huggingface.co, or unset it.";
            LoadError::new("HF_ENDPOINT is no http or https address", remedy)
        })?;
        let withholds_token = variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let authorization = variables.token(&home).filter(|_| !withholds_token).map(|token| {
            let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                LoadError::new("the hub's token has a character that no token has", "Set HF_TOKEN again.")
            })?;
            header.set_sensitive(true);
            Ok(header)
        });
        let origin = variables.get("HF_HUB_USER_AGENT_ORIGIN").map(|origin| format!("; origin/{origin}"));
        let offline = if variables.get("HF_HUB_OFFLINE").is_some() { "HF_HUB_OFFLINE" } else { "TRANSFORMERS_OFFLINE" };
        Ok(Self {
            caches,
            offline: variables.is_on(offline),
            endpoint,
            authorization: authorization.transpose()?,
            withholds_token,
            user_agent: format!("penstock/{}{}", env!("CARGO_PKG_VERSION"), origin.unwrap_or_default()),
            etag_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT", 10.0)?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT", 30.0)?,
            shows_progress: !variables.is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            makes_links: !variables.is_on("HF_HUB_DISABLE_SYMLINKS"),
        })
    }

    pub(super) fn cache_for(&self, repo: &Repo) -> Cache {
        let has_it = |cache: &&PathBuf| cache.join(repo.folder_name()).join("snapshots").is_dir();
        Cache::new(self.caches.iter().find(has_it).unwrap_or(&self.caches[0]).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `settings` are `NAME=value`, with spaces between them.
    fn options(flag: Option<&str>, settings: &str) -> Result<HubOptions, LoadError> {
        let pairs = || settings.split(' ').filter_map(|pair| pair.split_once('=')).chain([("HOME", "/home/ada")]);
        let value = |name: &str| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        HubOptions::new(flag.map(PathBuf::from), &Variables(&value))
    }

    #[test]
    fn the_cache_is_where_the_library_has_it() {
        for (flag, settings, cache) in [
            (None, "", "/home/ada/.cache/huggingface/hub"),
            (None, "XDG_CACHE_HOME=~/c", "/home/ada/c/huggingface/hub"),
            (None, "HF_HOME=$DISK/${WHO}/$UNSET DISK=/mnt WHO=ada", "/mnt/ada/$UNSET/hub"),
            (Some("~/old"), "HUGGINGFACE_HUB_CACHE=~/old HF_HOME=/h", "/home/ada/old"),
            (Some("/old"), "HUGGINGFACE_HUB_CACHE=/old HF_HUB_CACHE=/new", "/new"),
            (Some("/flag"), "HUGGINGFACE_HUB_CACHE=/old HF_HUB_CACHE=/new", "/flag"),
        ] {
            assert_eq!(options(flag, settings).unwrap().caches[0], Path::new(cache), "{settings}");
        }
    }

    #[test]
    fn the_token_is_the_one_that_the_library_would_send() {
        let home = tempfile::tempdir().unwrap();
        let stored = "[oauth-a]\nhf_token = first\n\n[oauth-b]\nexpires_at = 1\nhf_token = second\n";
        for (file, text) in [("token", "saved\r\n"), ("other", "moved"), ("stored_tokens", stored)] {
            std::fs::write(home.path().join(file), text).unwrap();
        }
        for (settings, token) in [
            ("", Some("saved")),
            ("HF_TOKEN_PATH=$HF_HOME/other", Some("moved")),
            ("HF_TOKEN=new HUGGING_FACE_HUB_TOKEN=old", Some("new")),
            ("HF_TOKEN=new HF_PROFILE=b", Some("second")),
            ("HF_TOKEN=new HF_PROFILE=c", None),
            ("HF_TOKEN=new HF_HUB_DISABLE_IMPLICIT_TOKEN=Yes", None),
        ] {
            let sent = options(None, &format!("HF_HOME={} {settings}", home.path().display())).unwrap().authorization;
            assert_eq!(sent.as_ref().map(|it| &it.to_str().unwrap()["Bearer ".len()..]), token, "{settings}");
        }
    }

    #[test]
    fn switches_and_timeouts_are_read_as_the_library_reads_them() {
        let read = |settings: &str| options(None, settings).unwrap();
        assert!(read("HF_HUB_OFFLINE=ON").offline && read("HF_HUB_OFFLINE= TRANSFORMERS_OFFLINE=true").offline);
        assert!(!read("HF_HUB_OFFLINE=0 TRANSFORMERS_OFFLINE=1").offline);
        assert_eq!(read("HF_HUB_ETAG_TIMEOUT=0").etag_timeout.as_secs(), 10);
        assert_eq!(read("HF_HUB_DOWNLOAD_TIMEOUT=86400").download_timeout.as_secs(), 86_400);
        assert_eq!(read("HF_HUB_ETAG_TIMEOUT=99999999999999999999999").etag_timeout.as_secs(), 365 * 86_400);
        assert!(options(None, "HF_HUB_ETAG_TIMEOUT=10s").is_err_and(|it| it.cause.contains("HF_HUB_ETAG_TIMEOUT")));
    }
}
