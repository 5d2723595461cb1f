//! A GGUF file as a model. Its metadata becomes the config that transformers would have saved, and its tensors take
//! transformers' names and layouts, so that families, adapters and shards know nothing of the format.

mod config;
mod layout;
mod mmproj;
mod names;
mod tensors;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use penstock_gguf::Gguf;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use self::config::POOLING;
use self::layout::{Layout, NGRAM_TABLE};
pub use self::mmproj::ImageSettings;
pub(crate) use self::mmproj::Mmproj;
use self::names::Name;
use self::tensors::{Tensors, check_types};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, GGUF_CONFIG};
use crate::families::classes::{ENCODER, is_saved_as};
use crate::families::describe;
use crate::spec::{MatrixSlot, ModelSpec, Pooler, PoolerStage, Pooling, VectorSlot};

/// The fields of a `config.json` that follow from the file's metadata and tensor table.
pub(crate) fn read_config(file: &Path) -> Result<Map<String, Value>, LoadError> {
    Ok(config::read(&Gguf::open(file)?)?.1)
}

/// The tensors of the model that the file describes, under transformers' names.
pub(crate) fn open(file: &Path) -> Result<Checkpoint, LoadError> {
    let gguf = Gguf::open(file)?;
    let ((architecture, fields), ()) = LoadError::both(config::read(&gguf), check_types(&gguf))?;
    let config = Config::new(GGUF_CONFIG, fields);
    let (_, spec) = describe(&config)?;
    check_spec(&gguf, architecture, &spec)?;

    let mut layout = Layout { architecture, config: &config, tensors: Tensors::new(&gguf) };
    let (slots, mut seen, mut tensors) = (spec.network.slots(), HashSet::new(), BTreeMap::new());
    for part in slots.parts().filter(|part| !part.name.is_empty() && seen.insert(&part.name)) {
        // The resolver fills a head that is tied, and refuses any other tensor that is left out here.
        let is_saved = |name: &Name| name.module != "output" || name.suffix != ".weight" || layout.has(name);
        if let Some(name) = Name::of(architecture, &part.name).filter(is_saved) {
            tensors.extend(layout.tensor(&name, &part.shape).map(|tensor| (part.name.clone(), tensor)));
        }
    }
    layout.tensors.finish(|name| is_spare(&gguf, architecture, &spec, name))?;
    Ok(Checkpoint::of_gguf(tensors))
}

/// Refuses the keys that the family has not followed.
fn check_spec(gguf: &Gguf, architecture: &str, spec: &ModelSpec) -> Result<(), LoadError> {
    let (metadata, stack) = (&gguf.metadata, &spec.network.main);
    let key = format!("{architecture}.rope.dimension_count");
    if let Some((count, rotary)) = metadata.get::<usize>(&key)?.zip(stack.rotaries.first())
        && count != rotary.rotary_dim()
    {
        return Err(metadata.invalid(&key, &format!("this family rotates {} values of a head", rotary.rotary_dim())));
    }
    let key = format!("{architecture}.ple.head_vocab_sizes");
    let connections = stack.hyper.iter().flat_map(|hyper| &hyper.connections);
    for ngrams in connections.flat_map(|connection| &connection.ngrams) {
        if !ngrams.hash.sizes.iter().map(|&size| i64::from(size)).eq(metadata.require::<&[i64]>(&key)?.iter().copied())
        {
            return Err(metadata.invalid(&key, "it must have a prime for each head, in order and with none left out"));
        }
    }
    Ok(())
}

/// Whether the model answers the same without the tensor.
fn is_spare(gguf: &Gguf, architecture: &str, spec: &ModelSpec, name: &str) -> bool {
    let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let in_layer = in_layer.and_then(|(index, tensor)| Some((index.parse::<usize>().ok()?, tensor)));
    let is_for_drafts = |index: usize| {
        let counted = gguf.metadata.get::<usize>(&format!("{architecture}.block_count")).ok().flatten();
        counted.is_some_and(|count| index < count)
            || gguf.tensors.contains_key(&format!("blk.{index}.nextn.enorm.weight"))
    };
    match in_layer.map(|(index, tensor)| (spec.network.main.layers.get(index).ok_or(index), tensor)) {
        // The layers for multi-token prediction only draft tokens. Any other means that `block_count` is too small.
        Some((Err(index), _)) => is_for_drafts(index),
        Some((Ok(layer), "attn_k.weight" | "attn_v.weight" | "attn_k_norm.weight")) => {
            layer.attention().is_some_and(|attention| attention.kv_from.is_some())
        }
        // Some files have these beside the whole `attn_kv_b`.
        Some((_, "attn_k_b.weight" | "attn_v_b.weight")) => true,
        // The scales are for quantized activations and caches. T5 never reads the biases of its cross-attention.
        _ if [".input_scale", ".k_scale", ".v_scale", ".cross_attn_rel_b.weight"]
            .iter()
            .any(|it| name.ends_with(it)) =>
        {
            true
        }
        _ if name.starts_with("output.") => spec.network.head.pooler().is_some(),
        _ => config::rope::FACTORS.contains(&name) || architecture == "qwen4exp" && name == NGRAM_TABLE,
    }
}

/// The pooler of a file that embeds. The file does not say whether to normalize, and llama.cpp's server does.
pub(crate) fn pooler(config: &Config) -> Option<Pooler<MatrixSlot, VectorSlot>> {
    let name = config.peek(POOLING).filter(|_| is_saved_as(config, ENCODER))?;
    let pooling = Pooling::ALL.iter().find(|pooling| name == pooling.1)?.0;
    Some(Pooler { poolings: vec![pooling], stages: vec![PoolerStage::Normalize] })
}
