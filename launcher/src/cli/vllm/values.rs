//! The values of vLLM's flags that Penstock's own take in another form. Each function returns Penstock's flags, or
//! why the value is refused.

use serde_json::{Map, Value};

type Converted = Result<Vec<String>, String>;

fn flag(name: &str, value: impl std::fmt::Display) -> Converted {
    Ok(vec![format!("{name}={value}")])
}

/// Reads a count such as `8192`, `8k`, which is 8000, or `8K`, which is 8192.
pub fn count(value: &str) -> Result<usize, String> {
    const UNITS: [(char, f64); 4] = [('k', 1e3), ('m', 1e6), ('K', 1024.0), ('M', 1024.0 * 1024.0)];
    let scaled = |(unit, scale): (char, f64)| Some((value.strip_suffix(unit)?.parse::<f64>().ok()? * scale).round());
    let count = UNITS.into_iter().find_map(scaled).map(|count| count as usize).or(value.parse().ok());
    count.filter(|&count| count > 0).ok_or_else(|| "give it a positive count, such as 8192 or 8K".into())
}

pub fn max_model_len(value: &str) -> Converted {
    // The longest context that fits is the default.
    if ["auto", "-1"].contains(&value) { Ok(Vec::new()) } else { flag("--max-total-tokens", count(value)?) }
}

pub fn max_logprobs(value: &str) -> Converted {
    flag("--max-top-n-tokens", value.parse::<usize>().or(Err("give it a count, since there is always a limit"))?)
}

pub fn gpu_memory_utilization(value: &str) -> Converted {
    let share = value.parse::<f64>().ok().filter(|&share| share > 0.0 && share <= 1.0);
    flag("--cuda-memory-fraction", share.ok_or("give it a number above 0 and at most 1")?)
}

pub fn dtype(value: &str) -> Converted {
    match value {
        "auto" => Ok(Vec::new()),
        "half" => flag("--dtype", "float16"),
        "float" => flag("--dtype", "float32"),
        name => flag("--dtype", name),
    }
}

pub fn kv_cache_dtype(value: &str) -> Converted {
    match value {
        "float16" | "bfloat16" => flag("--kv-cache-dtype", "auto"),
        "int8_per_token_head" => flag("--kv-cache-dtype", "int8"),
        name => flag("--kv-cache-dtype", name),
    }
}

pub fn generation_config(value: &str) -> Converted {
    match value {
        "auto" | "vllm" | "none" => flag("--generation-config", value),
        _ => Err("give it auto or vllm, and a folder's settings as --override-generation-config".into()),
    }
}

/// What a model does follows from its files, so this only says what the files are expected to hold.
pub fn runner(value: &str) -> Converted {
    match value {
        "auto" | "none" => Ok(Vec::new()),
        "generate" => flag("--runner", "generate"),
        "pooling" | "embed" | "embedding" | "classify" | "score" => flag("--runner", "pooling"),
        _ => Err("a model can generate, embed, classify or score".into()),
    }
}

pub fn allowed_origins(value: &str) -> Converted {
    let origins: Vec<String> = serde_json::from_str(value).or(Err("give it a JSON list of origins"))?;
    if origins.is_empty() {
        return Err("name at least one origin, since without any a server that has a key allows them all".into());
    }
    Ok(origins.iter().map(|origin| format!("--cors-allow-origin={origin}")).collect())
}

/// Only the limit on images applies. Older versions took `image=4,video=1` in place of JSON.
pub fn limit_mm_per_prompt(value: &str) -> Converted {
    let pairs = || -> Option<Map<String, Value>> {
        let pair = |(kind, count): (&str, &str)| Some((kind.trim().into(), count.trim().parse().ok()?));
        value.split(',').map(|item| item.split_once('=').and_then(pair)).collect()
    };
    let limits = serde_json::from_str(value).ok().or_else(pairs).ok_or(r#"give it JSON such as {"image": 4}"#)?;
    match limits.get("image").and_then(|limit| if limit.is_object() { limit.get("count") } else { Some(limit) }) {
        Some(count) => flag("--max-images", count.as_u64().ok_or("give `image` a count")?),
        None => Ok(Vec::new()),
    }
}

pub fn mm_processor_cache_gb(value: &str) -> Converted {
    let gibibytes = value.parse::<f64>().ok().filter(|&size| size >= 0.0).ok_or("give it a number of GiB")?;
    flag("--image-cache-bytes", (gibibytes * f64::from(1 << 30)) as usize)
}

pub fn spec_method(method: &str) -> Converted {
    has_draft_model(method).map(|_| Vec::new())
}

/// Whether a speculative `method` drafts with other weights than the served model's.
fn has_draft_model(method: &str) -> Result<bool, String> {
    match method {
        "eagle3" | "draft_model" => Ok(true),
        "ngram" | "ngram_gpu" | "suffix" => Ok(false),
        _ if method.ends_with("mtp") => Ok(false),
        _ => Err(format!("the methods are ngram, mtp, eagle3 and draft_model, and not {method}. Leave it out")),
    }
}

/// Drafts change no reply, so the fields that only tune them are passed over.
pub fn speculative_config(value: &str) -> Converted {
    let config: Map<String, Value> = serde_json::from_str(value).or(Err("give it a JSON object"))?;
    let text = |name: &str| {
        let value = config.get(name).filter(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    let is_used = text("method").map_or(Ok(true), |method| has_draft_model(&method))?;
    let model = text("model").filter(|model| is_used && !["ngram", "[ngram]"].contains(&model.as_str()));
    let revision = text("revision").filter(|_| model.is_some());
    let flags =
        [("--speculate", text("num_speculative_tokens")), ("--draft-model-id", model), ("--draft-revision", revision)];
    Ok(flags.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?))).collect())
}
