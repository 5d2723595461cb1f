//! A model repository in Triton's layout: `NAME/VERSION/`.

use std::path::{Path, PathBuf};

use penstock_hub::within_archive;
use penstock_protocol::LoadError;
use penstock_router::api::kserve::Repository;

/// The folder of the newest version of the model `name`, or of the only model.
pub fn find(root: &Path, name: Option<&str>) -> Result<(PathBuf, Repository), LoadError> {
    let shown = root.display();
    let mut others = folders(root).map_err(|error| {
        LoadError::new(format!("cannot read the model repository {shown}: {error}"), "Check --model-repository.")
    })?;
    others.retain(|model| newest_version(&root.join(model)).is_some());
    let place = match name {
        Some(name) => others.iter().position(|model| model == name),
        None => (others.len() == 1).then_some(0),
    };
    let name = place.map(|place| others.remove(place)).ok_or_else(|| match others[..] {
        [] => LoadError::new(
            format!("the model repository {shown} has no folder NAME/VERSION, such as my-model/1"),
            "Save the model there, or give its own folder to --model-id instead.",
        ),
        _ => LoadError::new(
            format!("the model repository {shown} has {}", others.join(", ")),
            "Give one of these to --model-name, or list the folders of several in a --models-file.",
        ),
    })?;
    let version = newest_version(&root.join(&name)).unwrap_or_default();
    let folder = root.join(&name).join(&version);
    let folder = within_archive(&folder, &folder.to_string_lossy())?;
    Ok((folder, Repository { name: Some(name), version: Some(version), others }))
}

fn folders(parent: &Path) -> std::io::Result<Vec<String>> {
    let entries = parent.read_dir()?.flatten().filter(|entry| entry.path().is_dir());
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

fn newest_version(model: &Path) -> Option<String> {
    let numbered = folders(model).ok()?.into_iter().filter_map(|name| Some((name.parse::<u64>().ok()?, name)));
    numbered.max().map(|(_, name)| name)
}
