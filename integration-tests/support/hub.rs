//! A hub on loopback that serves folders as repositories. Like the real one, it redirects weights to another host.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::Launch;

/// What happens to one download of a weight file's values.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Status(u16),
    /// The connection closes after this many bytes.
    Cut(usize),
    /// The whole file comes, whatever range was asked for.
    WholeFile,
    /// The last byte is another.
    Damaged,
}

/// What its ETags are.
#[derive(Clone, Copy, Default)]
pub enum Tags {
    /// SHA-256 of weights, and Git's object id of other files.
    #[default]
    Hashes,
    /// SHA-1 of the content alone.
    PlainSha1,
    /// The same for every file, as a web server's time and size can be.
    Opaque,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub path: String,
    pub range: Option<String>,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct State {
    /// Each repository's revisions, with their commits.
    revisions: BTreeMap<(String, String), String>,
    commits: BTreeMap<String, BTreeMap<String, Vec<u8>>>,
    pub token: Option<String>,
    pub faults: VecDeque<Fault>,
    /// Whether it is a mirror that serves only files.
    pub lacks_api: bool,
    pub is_down: bool,
    pub tags: Tags,
    /// A file that always comes with another last byte.
    pub damaged: Option<&'static str>,
    /// How long it takes to list a commit.
    pub listing_delay: std::time::Duration,
    /// The header of each 429 that the next requests get.
    pub limits: VecDeque<&'static str>,
    /// What it says each weight file's size is, if not the truth.
    pub claimed_size: Option<u64>,
    pub seen: Vec<Seen>,
}

pub struct MockHub {
    port: u16,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl MockHub {
    pub fn start() -> Self {
        let (state, listeners) =
            (Arc::<Mutex<State>>::default(), [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
        let [port, storage] = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
        for listener in listeners {
            let state = state.clone();
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| answer(stream, &state, storage))
            });
        }
        Self { port, state, home: tempfile::tempdir().unwrap() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Commits the files of `folder`, and returns the commit.
    pub fn push(&self, id: &str, revision: &str, folder: &Path) -> String {
        let mut state = self.state();
        let sha = format!("{:040x}", state.commits.len() + 1);
        state.commits.insert(sha.clone(), files_under(folder, ""));
        state.revisions.extend([revision, &sha].map(|revision| ((id.into(), revision.into()), sha.clone())));
        sha
    }

    pub fn cache(&self) -> PathBuf {
        self.home.path().join("hub")
    }

    /// Points `launch` at this hub, with a cache of the hub's own and no token.
    pub fn with(&self, launch: Launch) -> Launch {
        let unset = ["HF_TOKEN", "HF_API_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"];
        let launch = unset.iter().fold(launch, |launch, name| launch.env(name, "")).env("HF_HOME", self.home.path());
        launch.env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.port)).env("NO_PROXY", "127.0.0.1")
    }

    pub fn launch(&self, id: &str) -> Launch {
        self.with(Launch::new(id))
    }

    /// The requests for weights that were not for their headers.
    pub fn weight_downloads(&self) -> Vec<Seen> {
        self.state().seen.iter().filter(|seen| seen.is_for_values()).cloned().collect()
    }
}

impl Seen {
    fn is_for_values(&self) -> bool {
        self.path.starts_with("/storage/") && self.range.as_ref().is_none_or(|range| range.ends_with('-'))
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>, storage: u16) {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| head.iter().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(": ")?.to_owned()));
    let Some([method, path, _]) =
        head.first().and_then(|line| <[&str; 3]>::try_from(Vec::from_iter(line.split(' '))).ok())
    else {
        return;
    };
    let seen = Seen {
        method: method.into(),
        path: path.split('?').next().unwrap().into(),
        range: header("range"),
        authorization: header("authorization"),
    };
    let state = &mut *state.lock().unwrap();
    let fault = seen.is_for_values().then(|| state.faults.pop_front()).flatten();
    let (status, headers, mut body) = match state.limits.pop_front() {
        Some(header) => (429, format!("{header}\r\n"), Vec::new()),
        None => reply(state, &seen, fault, storage),
    };
    if matches!(fault, Some(Fault::Damaged)) || state.damaged.is_some_and(|file| seen.path.ends_with(file)) {
        body.last_mut().into_iter().for_each(|byte| *byte ^= 1);
    }
    if seen.path.starts_with("/api/") {
        std::thread::sleep(state.listing_delay);
    }
    let sent = if method == "HEAD" {
        0
    } else if let Some(Fault::Cut(bytes)) = fault {
        bytes
    } else {
        body.len()
    };
    state.seen.push(seen);
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
}

fn reply(state: &State, seen: &Seen, fault: Option<Fault>, storage: u16) -> (u16, String, Vec<u8>) {
    let refuse = |status: u16| (status, "retry-after: 0\r\n".to_owned(), Vec::new());
    let sha_of = |owner: &str, name: &str, revision: &str| {
        state.revisions.get(&(format!("{owner}/{name}"), revision.replace("%2F", "/")))
    };
    let is_allowed = state.token.as_ref().is_none_or(|token| seen.authorization == Some(format!("Bearer {token}")));
    match (&seen.path.split('/').skip(1).collect::<Vec<_>>()[..], fault) {
        _ if state.is_down => refuse(503),
        (_, Some(Fault::Status(status))) => refuse(status),
        (["storage", sha, file @ ..], _) => {
            let content = &state.commits[*sha][&file.join("/")];
            let range = seen.range.as_ref().filter(|_| !matches!(fault, Some(Fault::WholeFile)));
            let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) else {
                return (200, String::new(), content.clone());
            };
            (
                206,
                String::new(),
                content[first.parse().unwrap()..last.parse().map_or(content.len(), |last: usize| last + 1)].to_vec(),
            )
        }
        // Like a gated model, it is listed to anyone.
        ([first, ..], _) if !is_allowed && *first != "api" => refuse(401),
        (["api", "models", owner, name, "revision", revision], _) if !state.lacks_api => {
            let Some(sha) = sha_of(owner, name, revision) else { return refuse(404) };
            let listed = |(file, content): (&String, &Vec<u8>)| {
                let lfs = is_weights(file).then(|| json!({"sha256": etag(Tags::Hashes, file, content)}));
                json!({"rfilename": file, "lfs": lfs})
            };
            let files: Vec<_> = state.commits[sha].iter().map(listed).collect();
            (
                200,
                String::new(),
                json!({"sha": sha, "pipeline_tag": "translation", "siblings": files}).to_string().into(),
            )
        }
        ([owner, name, "resolve", revision, file @ ..], _) => {
            let file = file.join("/");
            let found = sha_of(owner, name, revision).and_then(|sha| Some((sha, state.commits[sha].get(&file)?)));
            let Some((sha, content)) = found else { return refuse(404) };
            let (commit, etag) =
                (format!("x-repo-commit: {sha}\r\n"), format!("\"{}\"", etag(state.tags, &file, content)));
            if !is_weights(&file) {
                return (200, format!("{commit}etag: W/{etag}\r\n"), content.clone());
            }
            let (size, location) = (
                state.claimed_size.unwrap_or(content.len() as u64),
                format!("http://127.0.0.1:{storage}/storage/{sha}/{file}"),
            );
            (
                302,
                format!("{commit}x-linked-etag: {etag}\r\nx-linked-size: {size}\r\nlocation: {location}\r\n"),
                Vec::new(),
            )
        }
        _ => refuse(404),
    }
}

fn is_weights(file: &str) -> bool {
    [".safetensors", ".bin", ".gguf"].iter().any(|ending| file.ends_with(ending))
}

fn etag(tags: Tags, file: &str, content: &[u8]) -> String {
    let hash = match tags {
        Tags::Hashes if is_weights(file) => Sha256::digest(content).to_vec(),
        Tags::Hashes => Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()).to_vec(),
        Tags::PlainSha1 => Sha1::digest(content).to_vec(),
        Tags::Opaque => return "65e6ed20-1".into(),
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn files_under(folder: &Path, prefix: &str) -> BTreeMap<String, Vec<u8>> {
    let files = |entry: std::fs::DirEntry| match (format!("{prefix}{}", entry.file_name().display()), entry.path()) {
        (name, path) if path.is_dir() => files_under(&path, &format!("{name}/")),
        (name, path) => [(name, std::fs::read(path).unwrap())].into(),
    };
    std::fs::read_dir(folder).unwrap().flatten().flat_map(files).collect()
}
