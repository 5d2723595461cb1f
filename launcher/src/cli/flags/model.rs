//! The flags that name the model, its dtype and its defaults.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use penstock_model::SavedQuantization;
use penstock_protocol::{KvCacheDtype, LoadError, Precision, Quantization};
use serde_json::{Map, Value};

use super::adapters::AdapterFlags;

#[derive(Args)]
pub struct ModelFlags {
    /// A hub id such as `google/flan-t5-small`, a folder, a .tar.gz or a GGUF file. It may hold a LoRA adapter.
    /// `owner/name:Q4_K_M` chooses among GGUF files.
    #[arg(long, env)]
    pub model_id: Option<String>,
    /// A branch, a tag, a commit or `refs/pr/N` of a hub model.
    #[arg(long, env)]
    pub revision: Option<String>,
    /// The base of an adapter, in place of the one that it names.
    #[arg(long, env)]
    pub base_model_id: Option<String>,
    /// The file with a GGUF model's vision tower [default: the `mmproj` file beside the model].
    #[arg(long, env, value_name = "FILE")]
    pub mmproj: Option<String>,
    /// The most that an archive may unpack to, in bytes.
    #[arg(long, env, default_value = "256000000000")]
    pub max_archive_bytes: u64,
    /// The dtype to load weights in [default: the one they were saved in, but bfloat16 for float32 on a GPU].
    #[arg(long, env)]
    dtype: Option<Dtype>,
    /// Quantize the weights to `int8`, `int4` or `fp8` while they load. A checkpoint that was saved quantized needs no flag, and
    /// takes TGI's or vLLM's name for its kind, such as `gptq` or `awq`.
    #[arg(long, env, alias = "quantization")]
    quantize: Option<String>,
    /// Hold the KV cache in 8 bits: `int8`, or the less precise `fp8_e4m3` or `fp8_e5m2` [default: auto, as the weights].
    #[arg(long, env)]
    kv_cache_dtype: Option<String>,
    /// The hub cache [default: $HF_HUB_CACHE, $HF_HOME/hub or ~/.cache/huggingface/hub].
    #[arg(long, env)]
    pub huggingface_hub_cache: Option<String>,
    /// A folder to take the weight files from.
    #[arg(long, env)]
    pub weights_cache_override: Option<String>,
    /// Fields to use in place of those in the model's `config.json`, as in '{"max_position_embeddings": 65536}'.
    #[arg(long, env, value_name = "JSON", default_value = "", hide_default_value = true, value_parser = object)]
    pub hf_overrides: Map<String, Value>,
    /// A file to use in place of the model's `tokenizer_config.json`.
    #[arg(long, env)]
    pub tokenizer_config_path: Option<PathBuf>,
    /// A Jinja file to use in place of the model's chat template, or the template itself.
    #[arg(long, env, value_name = "FILE", value_parser = template_source)]
    chat_template: Option<String>,
    /// The chat template's variables where a request does not set them, as in '{"enable_thinking": false}'.
    #[arg(long, env, value_name = "JSON", default_value = "", hide_default_value = true, value_parser = object)]
    pub default_chat_template_kwargs: Map<String, Value>,
    /// Read a special token's text in a chat message as that token, which lets a message forge a turn.
    #[arg(long, env)]
    pub allow_special_tokens_in_chat: bool,
    /// Where the default sampling parameters come from.
    #[arg(long, env, default_value = "auto")]
    pub generation_config: GenerationConfig,
    /// Overrides for those defaults, as in '{"temperature": 0.2, "top_k": null}'.
    #[arg(long, env, value_name = "JSON", default_value = "", hide_default_value = true, value_parser = object)]
    pub override_generation_config: Map<String, Value>,
    #[command(flatten, next_help_heading = "Adapters that requests choose")]
    pub adapters: AdapterFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum GenerationConfig {
    /// The model's generation_config.json.
    Auto,
    /// Nowhere. Only the model's start and end tokens are taken.
    #[value(alias = "vllm")]
    None,
    /// What a batch output of format 1 was begun with: a decoder has only its end tokens, and no text is cleaned up.
    #[value(skip)]
    AsInBatchFormat1,
}

fn object(json: &str) -> Result<Map<String, Value>, String> {
    // Compose files often set a variable to nothing.
    let json = if json.is_empty() { "{}" } else { json };
    serde_json::from_str(json).map_err(|error| format!("it must be a JSON object: {error}"))
}

fn template_source(given: &str) -> Result<String, String> {
    if given.is_empty() || given.contains("{{") || given.contains("{%") {
        return Ok(given.into());
    }
    let source = std::fs::read_to_string(given).map_err(|error| format!("the file cannot be read: {error}"))?;
    let source = source.trim_start_matches('\u{feff}');
    if source.is_empty() { Err("the file is empty".into()) } else { Ok(source.into()) }
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Float32,
    #[value(alias = "b-float16")]
    Bfloat16,
    Float16,
}

impl ModelFlags {
    /// The source of the template that --chat-template names.
    pub fn chat_template(&self) -> Option<&str> {
        // Compose files often set a variable to nothing.
        self.chat_template.as_deref().filter(|source| !source.is_empty())
    }

    pub fn precision(&self) -> Option<Precision> {
        self.dtype.map(|dtype| match dtype {
            Dtype::Float32 => Precision::Float32,
            Dtype::Bfloat16 => Precision::Bfloat16,
            Dtype::Float16 => Precision::Float16,
        })
    }

    pub fn kv_cache_dtype(&self) -> Result<Option<KvCacheDtype>, LoadError> {
        let name = self.kv_cache_dtype.as_deref().unwrap_or_default();
        let remedy = match name {
            // Compose files often set a variable to nothing.
            "" | "auto" => return Ok(None),
            "int8" => return Ok(Some(KvCacheDtype::Int8)),
            "fp8" | "fp8_e4m3" | "fp8_e4m3fn" => return Ok(Some(KvCacheDtype::Fp8E4m3)),
            "fp8_e5m2" => return Ok(Some(KvCacheDtype::Fp8E5m2)),
            "q8_0" => "Give it int8, which has one scale for each head in place of one for every 32 numbers.",
            "f16" | "float16" | "bf16" | "bfloat16" | "f32" | "float32" => {
                "Give it auto. The KV cache then has 16 bits, or 32 with --dtype float32."
            }
            _ => "Give it auto, int8, fp8_e4m3 or fp8_e5m2. Of the 8-bit types, int8 is the most precise.",
        };
        Err(LoadError::new(format!("--kv-cache-dtype {name:?} is not supported"), remedy))
    }

    /// Sets --dtype or --quantize, whichever has the type that a model's `dtype_name` ends with.
    pub fn hold_as(&mut self, name: &str) {
        match Dtype::from_str(name.rsplit(' ').next().unwrap_or(name), false) {
            Ok(dtype) => self.dtype = Some(dtype),
            Err(_) if own_quantization(name).is_some() => self.quantize = Some(name.into()),
            Err(_) => {}
        }
    }

    fn quantize(&self) -> Option<&str> {
        // Compose files often set a variable to nothing.
        self.quantize.as_deref().filter(|name| !name.is_empty())
    }

    /// What the weights are quantized to while they load.
    pub fn quantization(&self) -> Result<Option<Quantization>, LoadError> {
        let known = |name: &str| {
            own_quantization(name).ok_or_else(|| {
                let remedy = "Leave out the flag and unset its variable, or give it int8, int4 or fp8, which take any \
                              unquantized checkpoint.";
                LoadError::new(format!("--quantize {name:?} is not supported"), remedy)
            })
        };
        self.quantize().filter(|name| !is_only_saved(name)).map(known).transpose()
    }

    /// Refuses a --quantize that names another kind of checkpoint, or that would round `saved` weights again.
    pub fn check_quantize(&self, saved: Option<&SavedQuantization>) -> Result<(), LoadError> {
        match (self.quantize(), saved) {
            (Some(name), Some(saved)) if !saved.is_named(name) => Err(LoadError::new(
                format!(
                    "--quantize is {name}, and the checkpoint is already quantized, by {} to {}",
                    saved.method,
                    saved.formats.join(" and ")
                ),
                "Leave out the flag and unset its variable: the weights are served as they were saved.",
            )),
            (Some(name), None) if is_only_saved(name) => Err(LoadError::new(
                format!("--quantize {name} is for a checkpoint that was saved that way, and this one is not quantized"),
                "Leave out the flag and unset its variable, or give it int8, int4 or fp8, which quantize while loading.",
            )),
            _ => Ok(()),
        }
    }
}

fn own_quantization(name: &str) -> Option<Quantization> {
    Quantization::ALL.into_iter().find(|it| it.to_string() == name)
}

fn is_only_saved(name: &str) -> bool {
    SavedQuantization::is_a_name(name) && own_quantization(name).is_none()
}
