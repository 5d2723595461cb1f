//! Finds an adapter for a base, and an adapter's base.
//!
//! Whole weights in the adapter's own folder may be its base, or the result of merging it, and nothing in them tells
//! which. So they are taken only if they are named as the base: applied to a merge, the adapter would count twice.

use std::path::{Path, PathBuf};

use penstock_files::read_json;
use penstock_gguf::is_gguf;
use penstock_model::{ADAPTER_CONFIG, CONFIG, WeightFiles};
use penstock_protocol::LoadError;
use serde::Deserialize;

use crate::location::Location;
use crate::options::Options;
use crate::remote::PendingWeights;
use crate::unpacked::Unpacked;

#[derive(Deserialize)]
struct AdapterConfig {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
}

/// The folder of the adapter that `id` names, whatever base it was trained on. An archive's lasts as long as the
/// [`Unpacked`] does.
pub fn find_adapter(id: &str, options: &Options) -> Result<(PathBuf, Option<Unpacked>), LoadError> {
    let found = Location::find(id, options.revision.as_deref(), options)?;
    if !found.is_adapter() {
        let remedy = "Name what PEFT's `save_pretrained` wrote. A whole model is served with another --model-id.";
        return Err(LoadError::new(format!("{id} has no {ADAPTER_CONFIG}"), remedy));
    }
    found.pending.into_iter().for_each(PendingWeights::skip);
    Ok((found.folder, found.unpacked))
}

/// The base of the `adapter` that `id` names, unless that is in the same place.
pub(crate) fn find_base(id: &str, adapter: &Location, options: &Options) -> Result<Option<Location>, LoadError> {
    let folder = &adapter.folder;
    let config: AdapterConfig = read_json(&folder.join(ADAPTER_CONFIG))?;
    let pending = adapter.pending.as_ref().and_then(|pending| pending.entry);
    let beside = pending.or(first_in(folder, WeightFiles::MODEL)).filter(|_| folder.join(CONFIG).exists());
    let remedy = match beside {
        Some(file) => format!(
            "The {file} beside the adapter may be its base, or may have it merged in already. If it is the base, add \
             `--base-model-id {id}`. If it is merged, move the adapter's files away."
        ),
        None => "--base-model-id names the adapter's base, as a hub id, a folder or a GGUF file.".into(),
    };
    let (base, revision) = match (&options.base, config.base_model_name_or_path.filter(|name| !name.is_empty())) {
        (Some(name), _) => (name.clone(), None),
        (None, Some(name)) if is_relative_to(folder, &name) => (folder.join(name).to_string_lossy().into_owned(), None),
        (None, Some(name)) if is_same(Path::new(&name), folder) && beside.is_some_and(|it| is_later(folder, it)) => {
            let cause = format!("{id} is its adapter's base, but its weights were written after the adapter");
            return Err(LoadError::new(cause, remedy));
        }
        (None, Some(name)) => (name, config.revision),
        (None, None) => {
            return Err(LoadError::new(format!("{ADAPTER_CONFIG} has no `base_model_name_or_path`"), remedy));
        }
    };
    if beside.is_some() && (base == id && revision.is_none() || is_same(Path::new(&base), folder)) {
        return Ok(None);
    }

    tracing::info!("this is an adapter, and its base is {base:?}");
    if let Some(file) = beside {
        tracing::info!("the {file} beside the adapter is not read, since the adapter may be merged into it already");
    }
    let found = Location::find(&base, revision.as_deref(), options).and_then(|place| match place.is_adapter() {
        true => Err(LoadError::new(format!("{base} is an adapter too"), "Merge that one into its own base first.")),
        false => Ok(Some(place)),
    });
    found.map_err(|error| {
        LoadError::new(format!("the adapter's base: {}", error.cause), format!("{}\n{remedy}", error.remedy))
    })
}

pub(crate) fn first_in(folder: &Path, files: &[&'static str]) -> Option<&'static str> {
    files.iter().copied().find(|file| folder.join(file).exists())
}

/// Whether `name` is a model as seen from the adapter's `folder`, and none as seen from here.
fn is_relative_to(folder: &Path, name: &str) -> bool {
    let is_model = |path: &Path| path.join(CONFIG).exists() || is_gguf(path);
    !is_model(Path::new(name)) && is_model(&folder.join(name))
}

fn is_same(first: &Path, second: &Path) -> bool {
    matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second)
}

/// Whether the file `weights` was written after the adapter's, as a merge that is saved over its base is.
fn is_later(folder: &Path, weights: &str) -> bool {
    let written = |file: &str| folder.join(file).metadata().and_then(|it| it.modified()).ok();
    first_in(folder, WeightFiles::ADAPTER).and_then(written).is_some_and(|adapter| written(weights) > Some(adapter))
}
