//! Weights that are still to be downloaded, and stand-ins for them that have only their headers.

use std::path::Path;

use penstock_model::WeightFiles;
use penstock_protocol::LoadError;
use tempfile::TempDir;

use super::download::{Commit, in_parallel};
use super::failure::Failure;
use super::repo::is_in;
use crate::disk;

pub(crate) struct PendingWeights {
    commit: Commit,
    /// One of [`WeightFiles::MODEL`], unless the files are a GGUF model's.
    pub(crate) entry: Option<&'static str>,
    files: Vec<String>,
    headers: Option<TempDir>,
}

impl PendingWeights {
    /// `other_shards` lie beside a whole file, and are needed to tell whether they differ from it.
    pub(super) fn new(commit: Commit, files: WeightFiles, other_shards: Vec<String>) -> Result<Self, LoadError> {
        let headers_tell_all = files.entry.contains("safetensors") && other_shards.is_empty();
        let headers = headers_tell_all.then(disk::scratch).and_then(Result::ok);
        if let Some(folder) = headers.as_ref().map(TempDir::path) {
            if files.entry.ends_with(".json") {
                let copied = std::fs::copy(commit.folder.join(files.entry), folder.join(files.entry));
                copied.map_err(Failure::Disk).map_err(commit.hub.explain(files.entry))?;
            }
            in_parallel(&files.parts, |part| {
                commit.fetch_header(part, &folder.join(part)).map_err(commit.hub.explain(part))
            })?;
        }
        Ok(Self {
            commit,
            entry: Some(files.entry),
            files: files.parts.into_iter().chain(other_shards).collect(),
            headers,
        })
    }

    /// The header has the config and the tokenizer, so if there is no place for it the `files` are downloaded at once.
    pub(super) fn of_gguf(commit: Commit, files: Vec<String>) -> Result<Option<Self>, LoadError> {
        let is_cached = files.iter().all(|file| is_in(&commit.folder, file));
        let pending =
            Self { headers: (!is_cached).then(disk::scratch).and_then(Result::ok), commit, entry: None, files };
        let (Some(folder), commit) = (pending.headers(), &pending.commit) else {
            return pending.download().map(|()| None);
        };
        in_parallel(&pending.files, |file| {
            commit.fetch_gguf_header(file, &folder.join(file)).map_err(commit.hub.explain(file))
        })?;
        Ok(Some(pending))
    }

    /// Skips weights that lie beside an adapter with another base. The commit is complete without them.
    pub(crate) fn skip(self) {
        self.commit.hub.remember(&self.commit.sha);
    }

    pub(crate) fn headers(&self) -> Option<&Path> {
        self.headers.as_ref().map(TempDir::path)
    }

    pub(crate) fn download(self) -> Result<(), LoadError> {
        drop(self.headers);
        self.commit.fetch(&self.files.iter().map(String::as_str).collect::<Vec<_>>())?;
        self.commit.hub.remember(&self.commit.sha);
        Ok(())
    }
}
