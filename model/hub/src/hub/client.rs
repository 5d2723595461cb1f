//! Requests to a hub, with its token.
//!
//! hf-hub's own client is not used: it has no time limits, does not tell a 429 from a 404, and sends the token to the
//! host that a download is redirected to.

use std::io::Read;
use std::time::{Duration, SystemTime};

use reqwest::blocking::Response;
use reqwest::header::{AUTHORIZATION, HeaderValue, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::HubOptions;
use super::retry::asked_pause;

const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;

#[derive(Debug)]
pub(super) enum Failure {
    Status {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// The connection failed or broke off, or the answer made no sense.
    Transfer(String),
    /// What came has not the hash that the hub gave for it.
    Damaged {
        hash: String,
    },
    Disk(std::io::Error),
}

impl Failure {
    pub(super) fn status(&self) -> Option<StatusCode> {
        if let Failure::Status { status, .. } = self { Some(*status) } else { None }
    }

    /// Whether the same request may work later.
    pub(super) fn may_pass(&self) -> bool {
        match self {
            Failure::Status { status, .. } => status.is_server_error() || [408, 429].contains(&status.as_u16()),
            Failure::Transfer(_) => true,
            Failure::Damaged { .. } | Failure::Disk(_) => false,
        }
    }

    /// With its causes, and without its address, which may be signed.
    pub(super) fn transfer(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let words = causes.map(|cause| cause.to_string().split(" for url").next().unwrap_or_default().to_owned());
        Failure::Transfer(words.collect::<Vec<_>>().join(": "))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Failure::Status { status, retry_after: Some(pause) } if !pause.is_zero() => {
                write!(f, "it answered {status}, and asks for a pause of {pause:?}")
            }
            Failure::Damaged { hash } => write!(f, "the download is damaged: it does not have the hub's hash, {hash}"),
            Failure::Status { status, .. } => write!(f, "it answered {status}"),
            Failure::Transfer(why) => f.write_str(why),
            Failure::Disk(error) => error.fmt(f),
        }
    }
}

pub(super) struct Client {
    http: reqwest::blocking::Client,
    pub(super) endpoint: Url,
    authorization: Option<HeaderValue>,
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
        Ok(Self { http, endpoint: options.endpoint.clone(), authorization: options.authorization.clone() })
    }

    pub(super) fn has_token(&self) -> bool {
        self.authorization.is_some()
    }

    pub(super) fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().iter_mut().for_each(|path| _ = path.pop_if_empty());
        segments
            .into_iter()
            .for_each(|segment| url.path_segments_mut().iter_mut().for_each(|path| _ = path.push(segment)));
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
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = self.authorization.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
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
                        retry_after: asked_pause(reply.headers(), SystemTime::now()),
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

    /// Of a large file, the hub's own redirect tells more than the host that it leads to.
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
