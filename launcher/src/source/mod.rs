//! Turns `--model-id` into a folder on this machine.

mod hub;

use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;

use crate::flags::ModelFlags;

pub struct Source {
    pub id: String,
    pub folder: PathBuf,
    pub weights_folder: PathBuf,
    pub sha: Option<String>,
    pub pipeline_tag: Option<String>,
}

pub async fn find(flags: &ModelFlags) -> Result<Source, LoadError> {
    let id = flags.model_id.clone().filter(|id| !id.is_empty()).ok_or_else(|| {
        LoadError::new(
            "no model is named",
            "Give --model-id (or MODEL_ID) a hub id, such as google/flan-t5-small, or a folder.",
        )
    })?;
    let (folder, sha, pipeline_tag) = match Path::new(&id) {
        path if path.is_dir() => (path.to_owned(), None, None),
        path if path.exists() => {
            return Err(LoadError::new(
                format!("{id} is a file"),
                "Give --model-id the folder that holds config.json.",
            ));
        }
        _ if is_hub_id(&id) => {
            let snapshot = hub::fetch(&id, flags).await?;
            (snapshot.folder, Some(snapshot.sha), snapshot.pipeline_tag)
        }
        _ => {
            let remedy = "Check the path. In a container, the folder must be mounted (docker run -v).";
            return Err(LoadError::new(format!("the folder {id} does not exist"), remedy));
        }
    };
    let weights_folder = flags.weights_cache_override.clone().unwrap_or_else(|| folder.clone());
    Ok(Source { id, folder, weights_folder, sha, pipeline_tag })
}

/// `name` or `owner/name`, in the characters that the hub allows.
fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}
