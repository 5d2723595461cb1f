//! Whether a folder holds a model, and if not, what it does hold and where a model is.

use std::path::{Path, PathBuf};

use penstock_files::dangling_link;
use penstock_model::{ADAPTER_CONFIG, CONFIG, Modules, WeightFiles};
use penstock_protocol::LoadError;

use crate::gguf;

const NAMES_SHOWN: usize = 12;
/// Deep enough for a hub cache's `models--*/snapshots/*` and a trainer's `runs/*/checkpoint-*`.
const SEARCH_DEPTH: usize = 4;
/// A repository has GGUF files at its root and in a folder for each type, and an archive may have one around it all.
const GGUF_DEPTH: usize = 3;
const FOLDERS_SEARCHED: usize = 2000;

/// A dangling link counts, so that reading it says what is wrong with it.
fn has(folder: &Path, file: &str) -> bool {
    folder.join(file).symlink_metadata().is_ok()
}

/// The folder itself, unless an early sentence-transformers saved its encoder in one below.
pub(crate) fn with_weights(folder: &Path) -> PathBuf {
    // What is wrong with the list is told when the model is opened.
    let listed = Modules::read(folder).ok().flatten().map(|modules| modules.encoder_folder());
    listed.filter(|below| below.is_dir()).unwrap_or_else(|| folder.into())
}

/// Scripts and trainers call their own settings `config.json` too, so it takes weights as well.
fn is_model(folder: &Path) -> bool {
    let folder = &with_weights(folder);
    has(folder, ADAPTER_CONFIG) || has(folder, CONFIG) && WeightFiles::MODEL.iter().any(|file| has(folder, file))
}

/// A folder with a config and no weights is the one meant, unless there is a whole model further down.
fn is_meant(folder: &Path) -> bool {
    is_model(folder) || has(folder, CONFIG) && models_under(folder).is_empty()
}

/// Lists a folder, without the hidden files that editors and macOS leave.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let shown =
        all.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.file_name() != "__MACOSX");
    let mut paths: Vec<PathBuf> = shown.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The models that lie least deep under `folder`, relative to it. A trainer's latest checkpoint comes first.
fn models_under(folder: &Path) -> Vec<PathBuf> {
    let mut level = vec![folder.to_owned()];
    for _ in 0..SEARCH_DEPTH {
        level =
            level.iter().flat_map(|parent| entries(parent)).filter(|it| it.is_dir()).take(FOLDERS_SEARCHED).collect();
        let models = level.iter().filter(|it| is_model(it)).filter_map(|it| it.strip_prefix(folder).ok());
        let mut models: Vec<PathBuf> = models.map(Path::to_owned).collect();
        if !models.is_empty() {
            models.sort_by_key(|model| std::cmp::Reverse(checkpoint_step(model).unwrap_or(u64::MAX)));
            return models;
        }
    }
    Vec::new()
}

/// The GGUF models in a folder and in those just below it, relative to it.
pub(crate) fn gguf_models(folder: &Path) -> Vec<String> {
    gguf::models(&files_under(folder))
}

/// The names of the files in a folder and in those just below it, relative to it.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    let (mut level, mut names) = (vec![folder.to_owned()], Vec::new());
    for _ in 0..GGUF_DEPTH {
        let files: Vec<PathBuf>;
        (level, files) = level.iter().take(FOLDERS_SEARCHED).flat_map(|it| entries(it)).partition(|it| it.is_dir());
        names.extend(files.iter().filter_map(|file| Some(file.strip_prefix(folder).ok()?.to_str()?.to_owned())));
    }
    names
}

/// Whether GGUF files are all the models that a folder has. A `config.json` beside them may be only for show.
pub(crate) fn has_only_gguf(folder: &Path) -> bool {
    !is_model(folder) && !gguf_models(folder).is_empty() && models_under(folder).is_empty()
}

fn checkpoint_step(folder: &Path) -> Option<u64> {
    folder.file_name()?.to_str()?.strip_prefix("checkpoint-")?.parse().ok()
}

pub(crate) fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| name.escape_debug().to_string()).collect();
    match names.len() {
        0 => "nothing".to_owned(),
        1..=NAMES_SHOWN => names.join(", "),
        count => format!("{}, and {} more", names[..NAMES_SHOWN].join(", "), count - NAMES_SHOWN),
    }
}

fn contents(folder: &Path) -> String {
    let name = |path: PathBuf| {
        format!("{}{}", path.file_name().unwrap_or_default().display(), if path.is_dir() { "/" } else { "" })
    };
    std::fs::read_dir(folder).map_or_else(
        |error| format!("what cannot be listed ({error})"),
        |_| some_of(entries(folder).into_iter().map(name)),
    )
}

/// `point_to` says how to serve a model that was found further down.
fn no_model(folder: &Path, shown: &str, point_to: impl Fn(&Path) -> String) -> LoadError {
    let remedy = match &models_under(folder)[..] {
        [] => "Save the model with `save_pretrained`, which writes config.json beside the weights.".to_owned(),
        [only] => point_to(only),
        [first, others @ ..] => {
            format!(
                "{} There are also models in {}.",
                point_to(first),
                some_of(others.iter().map(|it| it.display().to_string()))
            )
        }
    };
    let lacks = if has(folder, CONFIG) { "weights" } else { CONFIG };
    LoadError::new(format!("{shown} has no {lacks}. It holds {}", contents(folder)), remedy)
}

pub(crate) fn check(folder: &Path, shown: &str, needs_weights: bool) -> Result<(), LoadError> {
    let point_to = |model: &Path| format!("{} would load: give that to --model-id.", folder.join(model).display());
    if is_meant(folder) || !needs_weights && has(folder, CONFIG) {
        Ok(())
    } else {
        Err(no_model(folder, shown, point_to))
    }
}

/// The model in an unpacked archive: at its root, or in one folder. One of a trainer's checkpoints is taken only if
/// nothing else was packed, since it may not be the trained model.
pub fn within_archive(root: &Path, shown: &str) -> Result<PathBuf, LoadError> {
    if is_meant(root) || has_only_gguf(root) {
        return Ok(root.to_owned());
    }
    let models = models_under(root);
    let is_alone = |model: &Path| model.ancestors().skip(1).all(|parent| entries(&root.join(parent)).len() == 1);
    match models.iter().filter(|model| checkpoint_step(model).is_none() || is_alone(model)).collect::<Vec<_>>()[..] {
        [model] => Ok(root.join(model)),
        _ => Err(no_model(root, shown, |model| {
            format!("{} would load: unpack it, or pack it by itself.", model.display())
        })),
    }
}

pub(crate) fn missing(path: &Path, error: &std::io::Error) -> LoadError {
    let shown = path.display();
    if error.kind() != std::io::ErrorKind::NotFound {
        return LoadError::new(
            format!("cannot read {shown}: {error}"),
            "Check the path, and that this user may read it.",
        );
    }
    if let Some(error) = dangling_link(path) {
        return error;
    }
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let nearest = absolute.ancestors().find(|parent| parent.is_dir());
    let nearest = nearest.map_or(String::new(), |parent| format!(". {} holds {}", parent.display(), contents(parent)));
    let what = if gguf::is_named_gguf(&shown.to_string()) { "file" } else { "folder or archive" };
    LoadError::new(
        format!("the {what} {shown} does not exist{nearest}"),
        "Check the path. In a container it must be mounted (docker run -v), and a hub id is only `owner/name`.",
    )
}
