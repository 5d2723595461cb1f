//! Turns `--model-id` into folders on this machine: from the hub, a folder or an archive, with an adapter's base.
//!
//! It works in two stages, so that a model can be refused before its weights are downloaded. [`Source::find`] fetches
//! the small files and the weight files' headers, and [`Source::download`] the rest. Both block.

mod adapter;
pub mod archive;
mod disk;
mod folder;
mod hub;
mod unpacked;

use std::path::{Path, PathBuf};

use penstock_model::WeightFiles;
use penstock_protocol::{Folders, LoadError};

use self::adapter::{find_base, first_in};
pub use self::disk::discard_scratch;
pub use self::folder::within_archive;
pub use self::hub::HubOptions;
use self::hub::Pending;
pub use self::unpacked::{Archive, Unpacked};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// Of the files for which the argument is true, those that a model needs besides its configs and weights.
pub type TextFiles = fn(&dyn Fn(&str) -> bool) -> Vec<&'static str>;

pub struct Options {
    pub revision: Option<String>,
    /// An adapter's base, in place of the one that it names.
    pub base: Option<String>,
    /// A folder to take the weight files from.
    pub weights: Option<PathBuf>,
    pub largest_archive: u64,
    pub hub: HubOptions,
    pub text_files: TextFiles,
}

/// Dropping it removes what was unpacked.
pub struct Source {
    model: Place,
    base: Option<Place>,
    is_adapter: bool,
    weights: Option<PathBuf>,
}

/// One repository, folder or archive.
#[derive(Default)]
struct Place {
    folder: PathBuf,
    sha: Option<String>,
    pipeline_tag: Option<String>,
    pending: Option<Pending>,
    unpacked: Option<Unpacked>,
}

impl Source {
    pub fn find(id: &str, options: &Options) -> Result<Self, LoadError> {
        let mut model = Place::find(id, options.revision.as_deref(), options)?;
        let is_adapter = model.folder.join(ADAPTER_CONFIG).exists();
        if options.base.is_some() && !is_adapter {
            let cause = format!("--base-model-id is for an adapter, and {id} has no {ADAPTER_CONFIG}");
            return Err(LoadError::new(cause, "Leave it out."));
        }
        if let Some(file) = first_in(&model.folder, WeightFiles::ADAPTER).filter(|_| !is_adapter) {
            tracing::warn!("{id} has no {ADAPTER_CONFIG}, so its {file} is not applied");
        }
        let base = if is_adapter { find_base(id, &model, options)? } else { None };
        model.pending.take_if(|_| base.is_some()).into_iter().for_each(Pending::skip);
        let source = Self { model, base, is_adapter, weights: options.weights.clone() };
        if source.is_complete() {
            WeightFiles::check_one_save(&source.folders().weights)?;
        }
        Ok(source)
    }

    fn whole_model(&self) -> &Place {
        self.base.as_ref().unwrap_or(&self.model)
    }

    /// Until the download, the weights' folder has files with true headers and no values.
    pub fn folders(&self) -> Folders {
        let whole = self.whole_model();
        let stand_ins = whole.pending.as_ref().and_then(Pending::headers).map(Path::to_owned);
        Folders {
            config: whole.folder.clone(),
            weights: self.weights.clone().or(stand_ins).unwrap_or_else(|| whole.folder.clone()),
            adapter: self.is_adapter.then(|| self.model.folder.clone()),
        }
    }

    /// Whether the weights' names and shapes can be read yet. A PyTorch file has no header to fetch ahead.
    pub fn has_headers(&self) -> bool {
        self.whole_model().pending.as_ref().is_none_or(|pending| pending.headers().is_some())
    }

    pub fn is_complete(&self) -> bool {
        self.whole_model().pending.is_none()
    }

    pub fn download(&mut self) -> Result<(), LoadError> {
        let Some(pending) = self.base.as_mut().unwrap_or(&mut self.model).pending.take() else { return Ok(()) };
        pending.download()?;
        WeightFiles::check_one_save(&self.folders().weights)
    }

    /// The first folder, of an adapter's and then its base's, that passes `has`. If none does, the base's.
    pub fn folder_with(&self, has: impl Fn(&Path) -> bool) -> &Path {
        if has(&self.model.folder) { &self.model.folder } else { &self.whole_model().folder }
    }

    /// What keeps its folders there, if they came of archives.
    pub fn into_unpacked(self) -> impl Iterator<Item = Unpacked> {
        self.model.unpacked.into_iter().chain(self.base.and_then(|base| base.unpacked))
    }

    /// The hub's commit.
    pub fn sha(&self) -> Option<String> {
        self.model.sha.clone()
    }

    pub fn pipeline_tag(&self) -> Option<String> {
        self.model.pipeline_tag.clone()
    }
}

impl Place {
    fn find(id: &str, revision: Option<&str>, options: &Options) -> Result<Self, LoadError> {
        let path = Path::new(id);
        match path.metadata() {
            Ok(found) if found.is_dir() => folder::check(path, id, options.weights.is_none())
                .map(|()| Self { folder: folder::with_weights(path), ..Self::default() }),
            Ok(_) => {
                let unpacked = Unpacked::new(path, options.largest_archive)?;
                let folder = folder::with_weights(&within_archive(unpacked.path(), id)?);
                let mut place = Self { folder, ..Self::default() };
                place.unpacked.replace(unpacked);
                Ok(place)
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && is_hub_id(id) => {
                hub::fetch(id, revision.unwrap_or("main"), options).or_else(|from_hub| {
                    // With its first half here, it is likely a mistyped path.
                    let as_path = path.parent().filter(|parent| parent.is_dir()).map(|_| folder::missing(path, &error));
                    LoadError::both(as_path.map_or(Ok(()), Err), Err(from_hub)).map(|((), place)| place)
                })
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
