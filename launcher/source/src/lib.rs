//! Turns `--model-id` into folders on this machine: from the hub, a folder or an archive, with an adapter's base.
//!
//! It works in two stages, so that a model can be refused before its weights are downloaded. [`Source::find`] fetches
//! the small files and the weight files' headers, and [`Source::download`] the rest. Both block.

pub mod archive;
mod disk;
mod folder;
mod hub;
mod unpacked;

use std::path::{Path, PathBuf};

use penstock_files::read_json;
use penstock_protocol::{Folders, LoadError};
use penstock_shard::WeightFiles;
use serde::Deserialize;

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

#[derive(Deserialize)]
struct AdapterConfig {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
}

impl Source {
    pub fn find(id: &str, options: &Options) -> Result<Self, LoadError> {
        let model = Place::find(id, options.revision.as_deref(), options)?;
        let is_adapter = model.folder.join(ADAPTER_CONFIG).exists();
        if options.base.is_some() && !is_adapter {
            let cause = format!("--base-model-id is for an adapter, and {id} has no {ADAPTER_CONFIG}");
            return Err(LoadError::new(cause, "Leave it out."));
        }
        // As in transformers, an adapter that was saved beside a whole model belongs to that one.
        let has_weights = model.pending.is_some() || WeightFiles::MODEL.iter().any(|it| model.folder.join(it).exists());
        let holds_its_base = has_weights && model.folder.join(CONFIG).exists() && options.base.is_none();
        let base = (is_adapter && !holds_its_base).then(|| find_base(&model.folder, options)).transpose()?;
        Ok(Self { model, base, is_adapter, weights: options.weights.clone() })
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
        self.base.as_mut().unwrap_or(&mut self.model).pending.take().map_or(Ok(()), Pending::download)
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

fn find_base(adapter: &Path, options: &Options) -> Result<Place, LoadError> {
    let config: AdapterConfig = read_json(&adapter.join(ADAPTER_CONFIG))?;
    let another = "--base-model-id names the adapter's base, as a hub id or a folder.";
    let (id, revision) = match (&options.base, config.base_model_name_or_path.filter(|id| !id.is_empty())) {
        (Some(id), _) => (id.clone(), None),
        (None, Some(id)) if !Path::new(&id).exists() && adapter.join(&id).join(CONFIG).exists() => {
            (adapter.join(id).to_string_lossy().into_owned(), None)
        }
        (None, Some(id)) => (id, config.revision),
        (None, None) => {
            return Err(LoadError::new(format!("{ADAPTER_CONFIG} has no `base_model_name_or_path`"), another));
        }
    };
    tracing::info!("this is an adapter, and its base is {id:?}");
    let base = Place::find(&id, revision.as_deref(), options).and_then(|base| {
        match base.folder.join(ADAPTER_CONFIG).exists() {
            true => Err(LoadError::new(format!("{id} is an adapter too"), "Merge that one into its own base first.")),
            false => Ok(base),
        }
    });
    base.map_err(|LoadError { cause, remedy }| {
        LoadError::new(format!("the adapter's base: {cause}"), format!("{remedy}\n{another}"))
    })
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
