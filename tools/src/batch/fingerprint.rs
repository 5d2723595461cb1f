//! The fingerprint of a run: everything that decides what it writes. An output is resumed only if the two match.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::path::Path;

use penstock_gguf::split_files;
use penstock_model::manifest::{fingerprinted_files, was_not_always_fingerprinted};
use penstock_protocol::{Folders, KvCacheDtype, LoadError};
use penstock_router::adapters::Adapters;
use penstock_router::service::Identity;
use penstock_tokenizer::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::flags::{JobFlags, OutputFormat};
use super::generation::{Generation, flag_of};
use super::input::Input;

/// The format version of `OUTPUT.resume`. Raise it with any change to that file's lines, or to the rows that
/// one input and one set of flags give.
pub const VERSION: u64 = 2;

const COMMIT: &str = "commit";
const DTYPE: &str = "dtype";
const MMPROJ: &str = "the mmproj file";

/// Each value is JSON, as a text, so that a number reads back to the last digit.
type Properties = BTreeMap<String, String>;

/// The engine's flags that can change a row.
pub struct EngineSettings<'a> {
    pub model_id: Option<&'a str>,
    pub tokenizer_config_path: Option<&'a Path>,
    pub hf_overrides: &'a Map<String, Value>,
    pub chat_template: Option<&'a str>,
    pub default_chat_template_kwargs: &'a Map<String, Value>,
    pub allow_special_tokens_in_chat: bool,
    pub ignores_generation_config: bool,
    pub override_generation_config: &'a Map<String, Value>,
    pub kv_cache_dtype: Option<KvCacheDtype>,
    pub mm_processor_kwargs: &'a Map<String, Value>,
    /// These two are as the flags give them. The limits in force can depend on how much memory happens to be free.
    pub max_input_tokens: Option<NonZeroUsize>,
    pub max_total_tokens: Option<NonZeroUsize>,
}

#[derive(Serialize, Deserialize)]
pub struct Fingerprint {
    /// An output keeps the version that it was begun with.
    #[serde(rename = "penstock_batch")]
    version: u64,
    /// The hash of the input's bytes, after decompression.
    input: String,
    /// They are keyed by their flags.
    settings: Properties,
    /// The commit, the weights' type and each file's hash. It is None until the model has loaded.
    model: Option<Properties>,
}

impl Fingerprint {
    pub fn new(
        job: &JobFlags,
        engine: &EngineSettings,
        input: &Input,
        generation: &Generation,
        format: OutputFormat,
        begun: Option<&Self>,
    ) -> Result<Self, LoadError> {
        let tokenizer_config = engine.tokenizer_config_path.map(hash).transpose()?;
        let overrides = BTreeMap::from_iter(engine.override_generation_config);
        let variables = BTreeMap::from_iter(engine.default_chat_template_kwargs);
        let processor = BTreeMap::from_iter(engine.mm_processor_kwargs);
        let settings = [
            ("model_id", json!(engine.model_id)),
            ("tokenizer_config_path", json!(tokenizer_config)),
            ("hf_overrides", json!(Some(BTreeMap::from_iter(engine.hf_overrides)).filter(|it| !it.is_empty()))),
            ("chat_template", json!(engine.chat_template.map(|source| blake3::hash(source.as_bytes()).to_string()))),
            ("default_chat_template_kwargs", json!(Some(variables).filter(|it| !it.is_empty()))),
            ("allow_special_tokens_in_chat", json!(engine.allow_special_tokens_in_chat)),
            ("generation_config", json!(engine.ignores_generation_config.then_some("none"))),
            ("override_generation_config", json!(Some(overrides).filter(|it| !it.is_empty()))),
            ("kv_cache_dtype", json!(engine.kv_cache_dtype.map(|dtype| dtype.to_string()))),
            ("mm_processor_kwargs", json!(Some(processor).filter(|it| !it.is_empty()))),
            ("max_input_tokens", json!(engine.max_input_tokens)),
            ("max_total_tokens", json!(engine.max_total_tokens)),
            ("input_format", json!(input.layout.format())),
            ("input_encoding", json!(input.source.encoding.name())),
            ("header_line", json!(input.layout.header_line())),
            ("max_record_bytes", json!(job.input.max_record_bytes)),
            ("input_key", json!(job.prompt.input_key)),
            ("template", json!(job.prompt.template)),
            ("chat", json!(job.prompt.chat)),
            ("system", json!(job.prompt.system)),
            ("image_key", json!(job.prompt.image_key)),
            ("output_format", json!(format)),
            ("seed", json!(generation.seed)),
        ];
        let fields = generation.fields.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let mut settings = properties(settings.into_iter().chain(fields).map(|(name, value)| (flag_of(name), value)));
        if let Some(begun) = begun.filter(|it| it.is_format_1()) {
            // Version 1 stored no header line, and an encoding only if one was given, so `check_reading` compares its
            // rows.
            let is_unnoted = |flag: &String| !begun.settings.contains_key(flag);
            settings.retain(|flag, _| !(["--input-encoding", "--header-line"].contains(&&**flag) && is_unnoted(flag)));
            let given = job.input.input_encoding.map(|it| json!(it.name()).to_string());
            settings.extend(Some(flag_of("input_encoding")).filter(|flag| !is_unnoted(flag)).zip(given));
        }
        Ok(Self {
            version: begun.map_or(VERSION, |it| it.version),
            input: input.source.hash.clone(),
            settings,
            model: None,
        })
    }

    /// In format version 1 rows have no `finish_reason`, and models have other defaults.
    pub fn is_format_1(&self) -> bool {
        self.version == 1
    }

    /// The type that the weights were held in, as `--dtype` or `--quantize` names it.
    pub fn dtype(&self) -> Option<String> {
        serde_json::from_str(self.model.as_ref()?.get(DTYPE)?).ok()
    }

    /// It reads the model's files, unless they are in a hub cache.
    pub fn with_model(
        self,
        model: &Identity,
        folders: &Folders,
        adapters: Option<&Adapters>,
    ) -> Result<Self, LoadError> {
        let mut all = vec![(COMMIT.to_owned(), json!(model.sha)), (DTYPE.to_owned(), json!(model.dtype))];
        let other_weights = Some(&folders.weights).filter(|&it| *it != folders.config);
        for file in folders.gguf.iter().flat_map(|file| split_files(file)) {
            all.push((format!("model/{}", file.file_name().unwrap_or_default().display()), json!(hash(&file)?)));
        }
        if let Some(file) = &folders.mmproj {
            all.push((MMPROJ.to_owned(), json!(hash(file)?)));
        }
        let model_folder = Some(&folders.config).filter(|_| folders.gguf.is_none());
        let own = [("model", model_folder), ("weights", other_weights), ("adapter", folders.adapter.as_ref())];
        for (whose, folder) in own.into_iter().filter_map(|(whose, folder)| Some((whose, folder?))) {
            for file in fingerprinted_files(folder, &Tokenizer::files(|file| folder.join(file).exists())) {
                let name = file.strip_prefix(folder).unwrap_or(&file).display();
                all.push((format!("{whose}/{name}"), json!(hash(&file)?)));
            }
        }
        for store in adapters.iter().map(|adapters| &adapters.store) {
            let hash = |name: &str| Some(blake3::Hash::from(store.open(name)?.ok()?.id.0).to_string());
            all.extend(store.names().iter().map(|name| (format!("the adapter {name}"), json!(hash(name)))));
        }
        Ok(Self { model: Some(properties(all)), ..self })
    }

    /// How the run that stored `earlier` differs, in words that follow "was begun".
    pub fn difference(&self, earlier: &Self) -> Option<String> {
        let input = (self.input != earlier.input).then(|| "from another input, or the input has changed".into());
        let settings = difference(&earlier.settings, &self.settings).map(|how| format!("with other settings: {how}"));
        let model = earlier.model.as_ref().zip(self.model.as_ref()).and_then(|(then, now)| difference(then, now));
        let version = (self.version != earlier.version).then(|| "meanwhile, by another release".into());
        version.or(input).or(settings).or(model.map(|how| format!("with another model: {how}")))
    }
}

fn properties(all: impl IntoIterator<Item = (String, Value)>) -> Properties {
    all.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name, value.to_string())).collect()
}

fn difference(then: &Properties, now: &Properties) -> Option<String> {
    // A model of floats may have a quantizer's settings left over in its folder.
    let is_new = |name: &String| {
        name == MMPROJ || name.split_once('/').is_some_and(|(_, file)| was_not_always_fingerprinted(file))
    };
    let differing =
        then.keys().chain(now.keys().filter(|name| !is_new(name))).filter(|&name| then.get(name) != now.get(name));
    // Another commit explains the rest, and says how to get the first one back.
    let name = differing.min_by_key(|&name| name != COMMIT)?;
    let [then, now] = [then, now].map(|properties| properties.get(name).map_or("absent", String::as_str));
    Some(match name.as_str() {
        // Prompts must stay out of the log.
        "--template" | "--system" => format!("{name} was not the same"),
        COMMIT => format!("the hub's commit (--revision) was {then}, and is now {now}"),
        DTYPE => format!("the weights (--dtype, --quantize) were {then}, and are now {now}"),
        flag if flag.starts_with("--") => format!("{flag} was {then:.200}, and is now {now:.200}"),
        file => format!("{} is not the same file", file.split_once('/').map_or(file, |(_, name)| name)),
    })
}

/// Files are compared by content, since a modification time does not survive a copy to the next machine, or the
/// unpacking of an archive.
fn hash(file: &Path) -> Result<String, LoadError> {
    // A hub cache names each file by its hash.
    let blob = file.read_link().ok().filter(|target| target.parent().is_some_and(|it| it.ends_with("blobs")));
    if let Some(name) = blob.as_deref().and_then(Path::file_name) {
        return Ok(name.to_string_lossy().into());
    }
    let read = |file: File| Ok::<_, io::Error>(blake3::Hasher::new().update_reader(file)?.finalize().to_string());
    File::open(file).and_then(read).map_err(|error| {
        LoadError::new(format!("cannot read {}: {error}", file.display()), "Check that file and its permissions.")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantizers_settings_count_only_if_the_stored_run_noted_them() {
        let with = |file: &str, hash: &str| properties([(format!("model/{file}"), json!(hash))]);
        let settings = with("quantize_config.json", "a");
        assert_eq!(difference(&Properties::new(), &settings), None);
        assert!(difference(&with("quantize_config.json", "b"), &settings).is_some());
        assert!(difference(&Properties::new(), &with("generation_config.json", "a")).is_some());
    }
}
