//! One hub repository, folder or archive.

use std::path::{Path, PathBuf};

use penstock_model::ConfigFile;
use penstock_protocol::LoadError;

use crate::folder::{self, within_archive};
use crate::options::Options;
use crate::remote::{self, PendingWeights, Snapshot};
use crate::unpacked::Unpacked;

pub(crate) struct Location {
    pub(crate) folder: PathBuf,
    pub(crate) config: ConfigFile,
    pub(crate) sha: Option<String>,
    pub(crate) pipeline_tag: Option<String>,
    pub(crate) pending: Option<PendingWeights>,
    pub(crate) unpacked: Option<Unpacked>,
}

impl Location {
    fn at(folder: PathBuf) -> Self {
        let config = ConfigFile::in_folder(&folder);
        Self { folder, config, sha: None, pipeline_tag: None, pending: None, unpacked: None }
    }

    pub(crate) fn find(id: &str, revision: Option<&str>, options: &Options) -> Result<Self, LoadError> {
        let path = Path::new(id);
        match path.metadata() {
            Ok(found) if found.is_dir() => {
                folder::check(path, id, options.weights.is_none()).map(|()| Self::at(folder::with_weights(path)))
            }
            Ok(_) => {
                let unpacked = Unpacked::new(path, options.largest_archive)?;
                let folder = folder::with_weights(&within_archive(unpacked.path(), id)?);
                Ok(Self { unpacked: Some(unpacked), ..Self::at(folder) })
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && is_hub_id(id) => {
                let fetched = remote::fetch(id, revision.unwrap_or("main"), options);
                // If the owner's name is a folder here, the id is likely a mistyped path.
                let is_path = fetched.is_err() && path.parent().is_some_and(Path::is_dir);
                let as_path = if is_path { Err(folder::missing(path, &error)) } else { Ok(()) };
                let ((), Snapshot { folder, sha, pipeline_tag, pending }) = LoadError::both(as_path, fetched)?;
                Ok(Self { sha: Some(sha), pipeline_tag, pending, ..Self::at(folder) })
            }
            Err(error) => Err(folder::missing(path, &error)),
        }
    }
}

/// `name` or `owner/name`, in the characters that the hub allows, and not named like an archive.
fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2
        && id.split('/').all(is_name)
        && ![".tar.gz", ".tgz", ".tar"].iter().any(|it| id.ends_with(it))
}
