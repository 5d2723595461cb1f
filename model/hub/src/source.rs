//! A model's folders: its own and, if it is an adapter, its base's.

use std::path::{Path, PathBuf};

use penstock_gguf::Metadata;
use penstock_model::{ADAPTER_CONFIG, ConfigFile, WeightFiles};
use penstock_protocol::{Folders, LoadError};

use crate::adapter::{find_base, first_in};
use crate::location::Location;
use crate::mmproj::Mmproj;
use crate::options::Options;
use crate::remote::PendingWeights;
use crate::unpacked::{Archive, Unpacked};

/// Dropping it removes what was unpacked.
pub struct Source {
    model: Location,
    base: Option<Location>,
    is_adapter: bool,
    weights: Option<PathBuf>,
}

impl Source {
    pub fn find(id: &str, options: &Options) -> Result<Self, LoadError> {
        let mut model = Location::find(id, options.revision.as_deref(), options)?;
        let is_adapter = model.is_adapter();
        if options.base.is_some() && !is_adapter {
            let cause = format!("--base-model-id is for an adapter, and {id} has no {ADAPTER_CONFIG}");
            return Err(LoadError::new(cause, "Leave it out."));
        }
        if let Some(file) =
            first_in(&model.folder, WeightFiles::ADAPTER).filter(|_| !is_adapter && model.gguf.is_none())
        {
            tracing::warn!("{id} has no {ADAPTER_CONFIG}, so its {file} is not applied");
        }
        let base = if is_adapter { find_base(id, &model, options)? } else { None };
        model.pending.take_if(|_| base.is_some()).into_iter().for_each(PendingWeights::skip);
        let source = Self { model, base, is_adapter, weights: options.weights.clone() };
        if matches!(options.mmproj, Mmproj::File(_)) && source.whole_model().gguf.is_none() {
            let cause = format!("--mmproj is for a GGUF model, and {id} is none");
            return Err(LoadError::new(cause, "Leave it out: the model's own vision tower is read."));
        }
        if source.is_complete() {
            source.check_one_save()?;
        }
        Ok(source)
    }

    fn check_one_save(&self) -> Result<(), LoadError> {
        if self.whole_model().gguf.is_some() { Ok(()) } else { WeightFiles::check_one_save(&self.folders().weights) }
    }

    fn whole_model(&self) -> &Location {
        self.base.as_ref().unwrap_or(&self.model)
    }

    /// Until the download, the weights' folder has files with true headers and no values.
    pub fn folders(&self) -> Folders {
        let (whole, adapter) = (self.whole_model(), self.is_adapter.then(|| self.model.folder.clone()));
        let config_overrides = whole.config.overrides_as_json();
        if let Some(file) = whole.gguf_file() {
            return Folders { mmproj: whole.mmproj_file(), adapter, config_overrides, ..Folders::of_gguf(file) };
        }
        let headers = whole.pending.as_ref().and_then(PendingWeights::headers).map(Path::to_owned);
        let weights = self.weights.clone().or(headers).unwrap_or_else(|| whole.folder.clone());
        Folders { config: whole.folder.clone(), weights, gguf: None, mmproj: None, adapter, config_overrides }
    }

    /// Whether the weights' names and shapes can be read yet. A PyTorch file has no header to fetch ahead.
    pub fn has_headers(&self) -> bool {
        self.whole_model().pending.as_ref().is_none_or(|pending| pending.headers().is_some())
    }

    pub fn is_complete(&self) -> bool {
        self.whole_model().pending.is_none()
    }

    pub fn download(&mut self) -> Result<(), LoadError> {
        if self.is_complete() {
            return Ok(());
        }
        self.base.as_mut().unwrap_or(&mut self.model).download()?;
        self.check_one_save()
    }

    /// The metadata of the whole model's GGUF file, if it is one, unless an adapter's folder passes `has`.
    pub fn metadata_unless(&self, has: impl Fn(&Path) -> bool) -> Result<Option<Metadata>, LoadError> {
        let file = self.whole_model().gguf_file().filter(|_| !(self.is_adapter && has(&self.model.folder)));
        file.as_deref().map(Metadata::read).transpose()
    }

    /// The whole model's GGUF file, as its repository or its folder names it.
    pub fn gguf_name(&self) -> Option<&Path> {
        self.whole_model().gguf.as_deref()
    }

    /// The first folder, of an adapter's and then its base's, that passes `has`. If none does, the base's.
    pub fn folder_with(&self, has: impl Fn(&Path) -> bool) -> &Path {
        if has(&self.model.folder) { &self.model.folder } else { &self.whole_model().folder }
    }

    /// The whole model's `config.json`.
    pub fn config(&self) -> &ConfigFile {
        &self.whole_model().config
    }

    pub fn config_mut(&mut self) -> &mut ConfigFile {
        &mut self.base.as_mut().unwrap_or(&mut self.model).config
    }

    /// The `config.json` of the folder that [`Source::folder_with`] gives.
    pub fn config_with(&self, has: impl Fn(&Path) -> bool) -> &ConfigFile {
        if has(&self.model.folder) { &self.model.config } else { self.config() }
    }

    /// The archives that its folders were unpacked from.
    pub fn archives(&self) -> impl Iterator<Item = Archive> {
        let unpacked = self.model.unpacked.iter().chain(self.base.iter().flat_map(|base| &base.unpacked));
        unpacked.map(|files| files.archive.clone())
    }

    /// The unpacked archives, which must be kept for as long as their folders are needed.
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
