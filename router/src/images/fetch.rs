//! Fetches images from the hosts that the operator has listed, and from no other.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use penstock_images::ImageError;
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use tokio::time::timeout;

use super::source::{ImageSource, Location, is_remote};
use crate::budget::Held;
use crate::error::Error;

/// How many of a request's images are fetched at once.
const AT_ONCE: usize = 4;

/// A host's name or address, with a port if only that one is meant.
#[derive(Clone, Debug)]
pub struct MediaHost {
    host: String,
    port: Option<u16>,
}

impl FromStr for MediaHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The parser that reads a request's URL reads this too, so both have the same spelling.
        let url =
            Url::parse(&format!("http://{text}")).ok().filter(|_| !text.contains(['/', '\\', '@', '?', '#', '*']));
        let url = url.ok_or("give one host, such as images.example.com, 10.0.0.7:8080 or [::1]")?;
        let port = text.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        Ok(Self { host: url.host_str().unwrap_or_default().into(), port })
    }
}

impl MediaHost {
    fn serves(&self, url: &Url) -> bool {
        url.host_str() == Some(&self.host) && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

#[derive(Clone, Debug)]
pub struct FetchLimits {
    /// With none, nothing is fetched.
    pub hosts: Vec<MediaHost>,
    /// The time and the bytes that all of a request's images may take together.
    pub time: Duration,
    pub bytes: usize,
    pub redirects: usize,
}

pub(super) struct Fetcher {
    client: Client,
    limits: FetchLimits,
    image_bytes: usize,
}

impl Fetcher {
    pub(super) fn new(limits: FetchLimits, image_bytes: usize) -> reqwest::Result<Self> {
        // Some hosts refuse a client that does not say what it is.
        let client = Client::builder().user_agent(concat!("penstock/", env!("CARGO_PKG_VERSION")));
        Ok(Self { client: client.redirect(Policy::none()).build()?, limits, image_bytes })
    }

    /// Replaces each of the `sources` that is a remote URL with its bytes. None is fetched unless all may be.
    pub(super) async fn fetch_all(&self, sources: Vec<&mut ImageSource>, held: &mut Held) -> Result<(), Error> {
        let (held, began, mut fetches) = (Mutex::new(held), Instant::now(), Vec::new());
        for source in sources {
            let Location::Url(url) = &source.location else { continue };
            if is_remote(url) {
                let url = Url::parse(url).map_err(|error| source.refused(format!("is not a valid URL: {error}")))?;
                self.check(&url).map_err(|host| source.refused(format!("is at {host}")))?;
                fetches.push(self.replace(source, url, &held, began));
            }
        }
        stream::iter(fetches).buffer_unordered(AT_ONCE).boxed().try_collect().await
    }

    async fn replace(
        &self,
        source: &mut ImageSource,
        url: Url,
        held: &Mutex<&mut Held>,
        began: Instant,
    ) -> Result<(), Error> {
        let time = self.limits.time;
        let fetched = timeout(time.saturating_sub(began.elapsed()), self.fetch(source, url, held)).await;
        let too_slow = |_| source.refused(format!("was not fetched within {time:?} (--media-fetch-timeout)"));
        source.location = Location::Fetched(Arc::new(fetched.map_err(too_slow)??));
        Ok(())
    }

    fn check(&self, url: &Url) -> Result<(), String> {
        if !["http", "https"].contains(&url.scheme()) {
            return Err("a URL that is neither http nor https".into());
        }
        let is_listed = self.limits.hosts.iter().any(|host| host.serves(url));
        let place = url.origin().ascii_serialization();
        is_listed.then_some(()).ok_or_else(|| format!("{place:.200}, which --allowed-media-domains does not list"))
    }

    async fn fetch(&self, source: &ImageSource, url: Url, held: &Mutex<&mut Held>) -> Result<Vec<u8>, Error> {
        let (mut response, mut bytes) = (self.follow(url).await.map_err(|reason| source.refused(reason))?, Vec::new());
        let too_large = || source.refused(ImageError::TooManyBytes { most: self.image_bytes });
        if response.content_length().is_some_and(|length| length > self.image_bytes as u64) {
            return Err(too_large());
        }
        while let Some(chunk) = response.chunk().await.map_err(|error| source.refused(failure(error)))? {
            let (mut held, most) = (held.lock(), self.limits.bytes);
            if bytes.len() + chunk.len() > self.image_bytes {
                return Err(too_large());
            } else if held.bytes() + chunk.len() > most {
                return Err(source.refused(format!("takes what is fetched past {most} bytes (--max-fetched-bytes)")));
            }
            held.grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// Redirects are followed here, so that each is checked before anything is sent to it.
    async fn follow(&self, mut url: Url) -> Result<Response, String> {
        for _ in 0..=self.limits.redirects {
            let request = self.client.get(url.clone()).header(ACCEPT, "image/png, image/jpeg, image/webp, image/gif");
            let response = request.send().await.map_err(failure)?;
            let (status, target) = (response.status(), response.headers().get(LOCATION));
            if status.is_success() {
                return Ok(response);
            }
            let target = target.filter(|_| status.is_redirection());
            let next = target.and_then(|target| url.join(&String::from_utf8_lossy(target.as_bytes())).ok());
            url = next.ok_or_else(|| format!("cannot be fetched: its host answered {status}"))?;
            self.check(&url).map_err(|host| format!("is redirected to {host}"))?;
        }
        Err(format!("is redirected more than {} times (--max-media-redirects)", self.limits.redirects))
    }
}

/// The URL is left out, since it may hold a signature and errors are logged.
fn failure(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("cannot be fetched: {}", causes.last().unwrap_or(&error))
}
