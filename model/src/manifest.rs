//! Which files are a model's. The hub client, the unpacker, the supervisor and `batch` all ask here.
//!
//! A tokenizer lists its own files. A function that takes `has` also serves a repository that is not on the disk yet.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use penstock_gguf::split_files;
use penstock_protocol::Folders;

use crate::checkpoint::{QUANTIZATION_FILES, WeightFiles};
use crate::config::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use crate::modules::Modules;

/// The settings at a model's root, which tell what else is needed.
pub const CONFIGS: [&str; 9] = {
    let ([gptq, awq, modelopt], [preprocessor, processor]) = (QUANTIZATION_FILES, PROCESSOR_FILES);
    [CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, Modules::FILE, gptq, awq, modelopt, preprocessor, processor]
};

/// They say how images or audio are prepared for the model.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// The files that sentence-transformers saved beside the encoder's, relative to the folder of `modules.json`.
pub fn module_files(modules: &Modules, has: impl Fn(&str) -> bool) -> Vec<String> {
    let first_of = |folder: &str, names: &[&str]| names.iter().map(|name| format!("{folder}{name}")).find(|it| has(it));
    let folders = modules.later_folders().map(|folder| format!("{folder}/"));
    let own = folders.flat_map(|folder| [first_of(&folder, &[CONFIG]), first_of(&folder, WeightFiles::MODEL)]);
    own.chain([first_of("", &[Modules::SETTINGS]), first_of("", Modules::ENCODER_SETTINGS)]).flatten().collect()
}

/// The files that [`Model::open`](crate::Model::open) would read now. Some of them may be missing.
pub fn loaded_files(folders: &Folders) -> Vec<PathBuf> {
    let with_weights = |config: PathBuf, folder: &Path, entries| {
        let weights = WeightFiles::in_folder(folder, entries).into_iter();
        let names = weights.flat_map(|WeightFiles { entry, parts }| parts.into_iter().chain([entry.to_owned()]));
        Vec::from_iter(names.map(|name| folder.join(name)).chain([config]))
    };
    let mut files = match &folders.gguf {
        Some(file) => split_files(file),
        None => with_weights(folders.config.join(CONFIG), &folders.weights, WeightFiles::MODEL),
    };
    files.extend(folders.mmproj.clone());
    if let Some(adapter) = &folders.adapter {
        files.extend(with_weights(adapter.join(ADAPTER_CONFIG), adapter, WeightFiles::ADAPTER));
    }
    if let Ok(Some(modules)) = Modules::of(folders) {
        files.push(modules.folder().join(Modules::FILE));
        for folder in modules.later_folders().map(|folder| modules.folder().join(folder)) {
            files.extend(with_weights(folder.join(CONFIG), &folder, WeightFiles::MODEL));
        }
    }
    files
}

/// The files of `folder` whose hashes identify a model. A trainer's logs and optimizer state are left out, since it may
/// still be writing them.
///
/// A stored `OUTPUT.resume` has these names as its keys, so a change to this list keeps such a run from resuming.
pub fn fingerprinted_files(folder: &Path, tokenizer_files: &[&str]) -> BTreeSet<PathBuf> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // The modules of sentence-transformers are in folders such as `2_Dense`.
    let is_module = |path: &PathBuf| {
        folder.join(Modules::FILE).exists() && name(path).split_once('_').is_some_and(|it| it.0.parse::<u8>().is_ok())
    };
    let is_config_or_weights = |name: String| {
        [CONFIG, ADAPTER_CONFIG].contains(&&*name)
            || [".safetensors", ".index.json"].iter().any(|end| name.ends_with(end))
            || name.contains("model") && name.ends_with(".bin")
    };
    let in_modules = entries(folder).filter(is_module).flat_map(|module| entries(&module).collect::<Vec<_>>());
    let found = entries(folder).chain(in_modules).filter(|file| is_config_or_weights(name(file)));
    let named =
        CONFIGS.iter().chain(&[Modules::SETTINGS]).chain(&Modules::ENCODER_SETTINGS[..1]).chain(tokenizer_files);
    found.chain(named.map(|name| folder.join(name))).filter(|file| file.is_file()).collect()
}

/// Whether a stored `OUTPUT.resume` may lack this file although the model had it, since it was not read then.
pub fn was_not_always_fingerprinted(name: &str) -> bool {
    QUANTIZATION_FILES.contains(&name) || PROCESSOR_FILES.contains(&name)
}

/// Whether a file of this name is likely a model's own, for a caller that has no folder to look into yet.
pub fn is_model_file(name: &str) -> bool {
    let starts = [CONFIG, "generation_config", "model", "pytorch_model", "adapter_", "tokenizer", "chat_template"];
    starts.iter().chain(&QUANTIZATION_FILES).chain(&PROCESSOR_FILES).any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprinted_files_are_those_that_stored_resume_files_name() {
        let kept = "2_Dense/config.json 2_Dense/model.safetensors adapter_config.json adapter_model.bin config.json \
                    config_sentence_transformers.json generation_config.json model.safetensors.index.json modules.json \
                    other.safetensors sentence_bert_config.json tokenizer.json";
        let others = "README.md optimizer.bin sentence_roberta_config.json training_args.bin checkpoint-1/config.json";
        let folder = tempfile::tempdir().unwrap();
        for file in kept.split(' ').chain(others.split(' ')).map(|name| folder.path().join(name)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let expected = BTreeSet::from_iter(kept.split(' ').map(|name| folder.path().join(name)));
        assert_eq!(fingerprinted_files(folder.path(), &["tokenizer.json"]), expected);
    }
}
