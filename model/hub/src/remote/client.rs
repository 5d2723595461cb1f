//! Requests to a hub, with its token.
//!
//! hf-hub's own client is not used: it has no time limits, does not tell a 429 from a 404, and sends the token to the
//! host that a download is redirected to.

use std::io::Read;
use std::time::{Duration, SystemTime};

use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::HubOptions;
use super::failure::Failure;
use super::retry::retry_delay;

const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;

pub(super) struct Client {
    http: reqwest::blocking::Client,
    pub(super) options: HubOptions,
}

/// What the hub says of a file.
pub(super) struct Metadata {
    pub(super) commit: Option<String>,
    pub(super) etag: String,
    pub(super) size: u64,
}

impl Client {
    pub(super) fn new(options: &HubOptions) -> Result<Self, Failure> {
        let http = reqwest::blocking::Client::builder()
            .user_agent(&options.user_agent)
            .redirect(Policy::none())
            .connect_timeout(options.etag_timeout.max(SHORTEST_CONNECT_TIMEOUT))
            .timeout(options.download_timeout);
        let http = http.build().map_err(|error| Failure::transfer(&error))?;
        Ok(Self { http, options: options.clone() })
    }

    pub(super) fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.options.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(segments);
        url
    }

    /// Follows redirects, up to one that `stops` it.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        range: Option<String>,
        limit: Option<Duration>,
        stops: fn(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let HubOptions { endpoint, authorization, .. } = &self.options;
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = authorization.as_ref().filter(|_| url.origin() == endpoint.origin()) {
                request = request.header(AUTHORIZATION, token);
            }
            request = range.iter().fold(request, |request, range| request.header(RANGE, range));
            request = limit.into_iter().fold(request, |request, limit| request.timeout(limit));
            let reply = request.send().map_err(|error| Failure::transfer(&error))?;
            let status = reply.status();
            match header(&reply, LOCATION.as_str()).and_then(|location| url.join(location).ok()) {
                Some(next) if status.is_redirection() && !stops(&reply) => url = next,
                _ if status.is_success() || status.is_redirection() && stops(&reply) => return Ok(reply),
                _ => {
                    return Err(Failure::Status {
                        status,
                        retry_after: retry_delay(reply.headers(), SystemTime::now()),
                    });
                }
            }
        }
        Err(Failure::Transfer("it redirects without end".into()))
    }

    pub(super) fn get(&self, url: Url, limit: Duration) -> Result<Response, Failure> {
        self.send(Method::GET, url, None, Some(limit), |_| false)
    }

    /// The bytes from `start` on, perhaps only those before `end`.
    pub(super) fn get_from(&self, url: Url, start: u64, end: Option<u64>) -> Result<impl Read + use<>, Failure> {
        let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = (start > 0 || end.is_some()).then(|| format!("bytes={start}-{last}"));
        let mut reply = self.send(Method::GET, url, range, None, |_| false)?;
        // A server may ignore the range, and send the whole file.
        let unwanted = if reply.status() == StatusCode::PARTIAL_CONTENT { 0 } else { start };
        std::io::copy(&mut (&mut reply).take(unwanted), &mut std::io::sink())
            .map_err(|error| Failure::transfer(&error))?;
        Ok(reply)
    }

    /// For a large file, the hub's own redirect has better metadata than the host that it leads to.
    pub(super) fn metadata(&self, url: Url, limit: Duration) -> Result<Metadata, Failure> {
        let reply =
            self.send(Method::HEAD, url, None, Some(limit), |reply| reply.headers().contains_key("x-linked-size"))?;
        let either = |linked: &str, plain: &str| header(&reply, linked).or(header(&reply, plain));
        // The tag becomes a file's name, so nothing in it may lead elsewhere.
        let etag = either("x-linked-etag", "etag")
            .map(|tag| tag.trim_start_matches("W/").replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', ""));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        match (etag.filter(|etag| (1..=128).contains(&etag.len())), size) {
            (Some(etag), Some(size)) => {
                Ok(Metadata { commit: header(&reply, "x-repo-commit").map(str::to_owned), etag, size })
            }
            _ => Err(Failure::Transfer("its answer lacks the file's ETag or size".into())),
        }
    }
}

fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}
