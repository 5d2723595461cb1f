//! A folder as transformers saves one, with random weights and a tokenizer whose words are `t0`, `t1` and so on.

use std::error::Error;

use indicatif::HumanBytes;
use penstock_protocol::{Precision, Token};
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::harness::{Fallible, Shape};

pub struct Checkpoint {
    pub folder: TempDir,
    pub size: HumanBytes,
    pub vocabulary: Token,
}

/// Writes it to the temporary folder. Dropping the future removes what was written.
pub async fn write(shape: Shape, layers: Option<usize>, precision: Precision) -> Fallible<Checkpoint> {
    let folder = TempDir::with_prefix("penstock-trial-")?;
    let path = folder.path().to_owned();
    let write = move || -> Result<_, Box<dyn Error + Send + Sync>> {
        let model = shape.model_with(layers, Some(precision))?;
        let words: Map<_, _> = (0..model.input_vocabulary()).map(|id| (format!("t{id}"), id.into())).collect();
        let tokenizer = json!({
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
        });
        std::fs::write(path.join("tokenizer.json"), tokenizer.to_string())?;
        std::fs::write(path.join("config.json"), shape.config(layers).to_string())?;
        model.save_random(&path)?;
        Ok((HumanBytes(model.weight_bytes() as u64), model.input_vocabulary() as Token))
    };
    let (size, vocabulary) = tokio::task::spawn_blocking(write).await?.map_err(|error| {
        format!("cannot write a checkpoint to {}: {error}. TMPDIR names another place", folder.path().display())
    })?;
    Ok(Checkpoint { folder, size, vocabulary })
}
