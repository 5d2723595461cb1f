//! The flags that name the LoRA adapters that requests may choose.

use std::collections::BTreeMap;

use clap::Args;
use penstock_protocol::LoadError;
use serde::Deserialize;

#[derive(Args)]
pub struct AdapterFlags {
    /// LoRA adapters that requests choose by `model` or `adapter_id`, with commas between. Each is a hub id or
    /// `NAME=FOLDER`, and may end in `@REVISION`.
    #[arg(long, env, value_name = "ADAPTERS", value_delimiter = ',')]
    lora_adapters: Vec<String>,
    /// The same in vLLM's forms, with spaces between: `NAME=FOLDER`, or '{"name": "NAME", "path": "FOLDER"}'.
    #[arg(long, num_args = 1.., value_name = "ADAPTER")]
    lora_modules: Vec<String>,
    /// A folder whose subfolders are adapters. Each is served under its name, and loaded when a request needs it.
    #[arg(long, env, value_name = "FOLDER")]
    lora_dir: Option<String>,
    /// The memory for loaded adapters, on the host or on each GPU [default: twice the named ones, and up to 2 GiB
    /// for a --lora-dir, within half of the free memory].
    #[arg(long, env, value_name = "BYTES")]
    pub lora_memory_bytes: Option<usize>,
}

/// A hub id, a folder or an archive.
#[derive(Debug, PartialEq)]
pub struct AdapterPlace {
    pub id: String,
    pub revision: Option<String>,
}

/// vLLM's JSON form. Its other fields say what the adapter's own files do.
#[derive(Deserialize)]
struct Module {
    name: String,
    path: String,
}

impl AdapterFlags {
    pub fn names_any(&self) -> bool {
        self.folder().is_some() || !self.named().is_ok_and(|named| named.is_empty())
    }

    pub fn folder(&self) -> Option<&str> {
        // Compose files often set a variable to nothing.
        self.lora_dir.as_deref().filter(|folder| !folder.is_empty())
    }

    pub fn named(&self) -> Result<BTreeMap<String, AdapterPlace>, LoadError> {
        let given =
            |all: &[String]| Vec::from_iter(all.iter().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()));
        let of_tgi = given(&self.lora_adapters).into_iter().map(|it| ("--lora-adapters", Some(as_in_tgi(&it)), it));
        let of_vllm = given(&self.lora_modules).into_iter().map(|it| ("--lora-modules", as_in_vllm(&it), it));
        let mut named = BTreeMap::new();
        for (flag, read, given) in of_tgi.chain(of_vllm) {
            // llm-d reads the names as a list with commas between.
            let is_whole = |(name, place): &(String, AdapterPlace)| {
                !name.is_empty() && !name.contains(',') && !place.id.is_empty()
            };
            let (name, place) = read.filter(is_whole).ok_or_else(|| {
                let remedy = "Give each adapter as NAME=FOLDER or NAME=owner/name, with no comma in its name.";
                LoadError::new(format!("{flag} has {given:?}, which names no adapter"), remedy)
            })?;
            if named.insert(name.clone(), place).is_some() {
                return Err(LoadError::new(format!("two adapters are named {name:?}"), "Give each its own name."));
            }
        }
        Ok(named)
    }
}

fn as_in_tgi(given: &str) -> (String, AdapterPlace) {
    let (name, place) = given.split_once('=').map_or((None, given), |(name, place)| (Some(name.trim()), place.trim()));
    let (id, revision) = match place.rsplit_once('@') {
        Some((id, revision)) if !std::path::Path::new(place).exists() => (id, Some(revision.into())),
        _ => (place, None),
    };
    (name.unwrap_or(id).into(), AdapterPlace { id: id.into(), revision })
}

fn as_in_vllm(given: &str) -> Option<(String, AdapterPlace)> {
    let Module { name, path } = match given.starts_with('{') {
        true => serde_json::from_str(given).ok()?,
        false => given.split_once('=').map(|(name, path)| Module { name: name.into(), path: path.into() })?,
    };
    Some((name, AdapterPlace { id: path, revision: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(of_tgi: &str, of_vllm: &[&str]) -> Result<Vec<String>, String> {
        let (lora_adapters, lora_modules) =
            (of_tgi.split(',').map(String::from).collect(), of_vllm.iter().map(|&it| it.into()).collect());
        let named = AdapterFlags { lora_adapters, lora_modules, lora_dir: None, lora_memory_bytes: None }.named();
        let shown =
            |(name, place): (_, AdapterPlace)| format!("{name} {} {}", place.id, place.revision.unwrap_or_default());
        Ok(named.map_err(|error| error.cause)?.into_iter().map(shown).collect())
    }

    #[test]
    fn both_servers_forms_are_read() {
        let json = r#"{"name": "e", "path": "/e,f", "base_model_name": "base"}"#;
        assert_eq!(
            named("a/a, a/b@v2,c=/c,,d=a/d@refs/pr/1", &[json, "f=/x=y"]).unwrap(),
            ["a/a a/a ", "a/b a/b v2", "c /c ", "d a/d refs/pr/1", "e /e,f ", "f /x=y "]
        );
        for (of_tgi, of_vllm, fault) in [("a=/a", "a=/b", "two"), ("a=", "", "a="), ("", "/a", "/a"), ("", "{}", "{}")]
        {
            assert!(named(of_tgi, &[of_vllm]).unwrap_err().contains(fault));
        }
    }
}
