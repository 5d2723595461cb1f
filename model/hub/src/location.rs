//! One hub repository, folder, archive or GGUF file.

use std::path::{Path, PathBuf};

use penstock_gguf::{is_gguf, split_files};
use penstock_model::{ADAPTER_CONFIG, CONFIG, ConfigFile};
use penstock_protocol::LoadError;

use crate::folder::{self, within_archive};
use crate::gguf::{self, Choice, is_named_gguf};
use crate::mmproj::{self, Mmproj};
use crate::options::Options;
use crate::remote::{self, PendingWeights, Snapshot};
use crate::unpacked::Unpacked;

pub(crate) struct Location {
    pub(crate) folder: PathBuf,
    /// The model, if it is a GGUF file: its first part, relative to the folder. Nothing else there counts then.
    pub(crate) gguf: Option<PathBuf>,
    /// The file with its vision tower, relative to the folder unless a flag named it.
    mmproj: Option<PathBuf>,
    pub(crate) config: ConfigFile,
    pub(crate) sha: Option<String>,
    pub(crate) pipeline_tag: Option<String>,
    pub(crate) pending: Option<PendingWeights>,
    pub(crate) unpacked: Option<Unpacked>,
}

impl Location {
    fn at(folder: PathBuf) -> Self {
        let config = ConfigFile::in_folder(&folder);
        Self { folder, gguf: None, mmproj: None, config, sha: None, pipeline_tag: None, pending: None, unpacked: None }
    }

    pub(crate) fn find(id: &str, revision: Option<&str>, options: &Options) -> Result<Self, LoadError> {
        let (id, wanted) = split_choice(id);
        let path = Path::new(id);
        let mut found = match path.metadata() {
            Ok(found) if found.is_dir() => Self::in_folder(path, id, wanted, options, || {
                folder::check(path, id, options.weights.is_none()).map(|()| path.into())
            })?,
            Ok(_) if is_gguf(path) || is_named_gguf(id) => match wanted {
                None => Self::of_file(path),
                Some(it) => return Err(LoadError::new(format!("{id} is one file"), format!("Leave out `:{it}`."))),
            },
            Ok(_) => {
                let unpacked = Unpacked::new(path, options.largest_archive)?;
                let found =
                    Self::in_folder(unpacked.path(), id, wanted, options, || within_archive(unpacked.path(), id));
                Self { unpacked: Some(unpacked), ..found? }
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && is_hub_id(id) && !path.is_symlink() => {
                let fetched = remote::fetch(id, wanted, revision.unwrap_or("main"), options);
                // If the owner's name is a folder here, the id is likely a mistyped path.
                let is_path = fetched.is_err() && path.parent().is_some_and(Path::is_dir);
                let as_path = if is_path { Err(folder::missing(path, &error)) } else { Ok(()) };
                let ((), Snapshot { folder, gguf, sha, pipeline_tag, pending }) = LoadError::both(as_path, fetched)?;
                let gguf = gguf.map(|choice| announced(id, choice, wanted));
                Self { gguf, sha: Some(sha), pipeline_tag, pending, ..Self::at(folder) }
            }
            Err(error) => return Err(folder::missing(path, &error)),
        };
        found.open_gguf(options).map(|()| found)
    }

    /// `own_weights` finds the model that is not a GGUF file.
    fn in_folder(
        folder: &Path,
        shown: &str,
        wanted: Option<&str>,
        options: &Options,
        own_weights: impl FnOnce() -> Result<PathBuf, LoadError>,
    ) -> Result<Self, LoadError> {
        let has_other_weights = options.weights.is_some() && folder.join(CONFIG).exists();
        if wanted.is_none() && (has_other_weights || !folder::has_only_gguf(folder)) {
            return own_weights().map(|folder| Self::at(folder::with_weights(&folder)));
        }
        let choice = gguf::choose(shown, &folder::gguf_models(folder), wanted)?;
        Ok(Self { gguf: Some(announced(shown, choice, wanted)), ..Self::at(folder.into()) })
    }

    fn of_file(path: &Path) -> Self {
        // The parts of a split model are found by their names, which a link may not have. Its last target may not have
        // them either, as in a hub cache.
        let targets =
            std::iter::successors(Some(path.to_owned()), |link| Some(link.with_file_name(link.read_link().ok()?)));
        let parts = targets.map(|file| split_files(&file)).find(|parts| parts.len() > 1);
        let first = parts.as_ref().map_or(path, |parts| &parts[0]);
        let folder = first.parent().unwrap_or(first);
        Self { gguf: first.file_name().map(PathBuf::from), ..Self::at(folder.into()) }
    }

    fn open_gguf(&mut self, options: &Options) -> Result<(), LoadError> {
        let Some(file) = self.gguf_file() else { return Ok(()) };
        if options.weights.is_some() {
            let cause = "--weights-cache-override names other weights, and a GGUF file has its own";
            return Err(LoadError::new(cause, "Leave out the flag, and unset its variable."));
        }
        if let Some(absent) = split_files(&file).iter().find(|part| part.symlink_metadata().is_err()) {
            let cause = format!("{} is missing, and is a part of the split model", absent.display());
            return Err(LoadError::new(cause, "Put all its parts in one folder, under the names that they came with."));
        }
        self.config = ConfigFile::in_gguf(&file);
        self.mmproj = match (&options.mmproj, self.gguf.as_deref().and_then(Path::to_str)) {
            (Mmproj::Beside, Some(model)) => {
                // A file's folder may be empty, which stands for the current one.
                let names = folder::files_under(&Path::new(".").join(self.headers()));
                mmproj::choose(&names, model).map(PathBuf::from)
            }
            (Mmproj::File(file), _) => Some(std::path::absolute(file).unwrap_or_else(|_| file.clone())),
            (Mmproj::None | Mmproj::Beside, _) => None,
        };
        Ok(())
    }

    /// Until the download, it has a true header and no values.
    pub(crate) fn gguf_file(&self) -> Option<PathBuf> {
        Some(self.headers().join(self.gguf.as_ref()?))
    }

    /// As [`Location::gguf_file`].
    pub(crate) fn mmproj_file(&self) -> Option<PathBuf> {
        Some(self.headers().join(self.mmproj.as_ref()?))
    }

    fn headers(&self) -> &Path {
        self.pending.as_ref().and_then(PendingWeights::headers).unwrap_or(&self.folder)
    }

    pub(crate) fn is_adapter(&self) -> bool {
        self.gguf.is_none() && self.folder.join(ADAPTER_CONFIG).exists()
    }

    pub(crate) fn download(&mut self) -> Result<(), LoadError> {
        self.pending.take().map_or(Ok(()), PendingWeights::download)?;
        if let Some(file) = self.gguf_file() {
            let overrides = std::mem::take(&mut self.config.overrides);
            self.config = ConfigFile::in_gguf(&file);
            self.config.overrides = overrides;
        }
        Ok(())
    }
}

fn announced(place: &str, Choice { file, others }: Choice, wanted: Option<&str>) -> PathBuf {
    match wanted.is_none() && !others.is_empty() {
        true => tracing::info!("{file:?} is taken; `{place}:TYPE` chooses another of {}", gguf::list(&others)),
        false => tracing::info!("{file:?} is taken from {place}"),
    }
    file.into()
}

/// Splits `PLACE:CHOICE`, unless it is all a path.
fn split_choice(id: &str) -> (&str, Option<&str>) {
    let is_there = |path: &str| Path::new(path).symlink_metadata().is_ok();
    match id.rsplit_once(':') {
        Some((place, wanted)) if !is_there(id) && (is_there(place) || is_hub_id(place) && !wanted.starts_with('/')) => {
            (place, Some(wanted).filter(|wanted| !wanted.is_empty()))
        }
        _ => (id, None),
    }
}

/// `name` or `owner/name`, in the characters that the hub allows, and not named like an archive or a GGUF file. Some
/// owners do end a repository's name with `.gguf`.
fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2
        && id.split('/').all(is_name)
        && ![".tar.gz", ".tgz", ".tar"].iter().any(|it| id.ends_with(it))
        && (id.contains('/') || !is_named_gguf(id))
}
