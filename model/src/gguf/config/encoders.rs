//! The configs of BERT's and T5's kin, and the head of any model that embeds or classifies.

use penstock_gguf::Strings;
use penstock_protocol::LoadError;
use serde_json::{Map, Value, json};

use super::common::head_dim;
use super::keys::Keys;
use crate::families::classes::{CLASSIFIER, ENCODER};

/// The field that names an embedder's pooling, as sentence-transformers does.
pub(in crate::gguf) const POOLING: &str = "pooling_mode";

/// RoBERTa is saved without the positions before its first, and is then BERT. DistilBERT alone has no token types.
pub(super) fn bert(keys: &Keys) -> Value {
    keys.only("attention.causal", false);
    if keys.has("cls.output.weight") && !keys.has("cls.weight") {
        keys.fault(LoadError::new(
            format!("{} is a BERT classifier without the pooler that its head reads", keys.gguf.metadata.file),
            "llama.cpp's converter leaves `pooler.dense` out, so serve the model as transformers saved it.",
        ));
    }
    let token_types = keys.rows("token_types.weight");
    json!({
        "model_type": if token_types.is_some() { "bert" } else { "distilbert" }, "type_vocab_size": token_types,
        "max_position_embeddings": keys.rows("position_embd.weight"), "hidden_dim": keys.columns("ffn_down.weight"),
    })
}

pub(super) fn t5(keys: &Keys) -> Value {
    let is_gated = keys.has("enc.blk.0.ffn_gate.weight");
    json!({
        "model_type": if keys.has("enc.blk.1.attn_rel_b.weight") { "umt5" } else { "t5" },
        "num_layers": keys.layers, "num_decoder_layers": keys.count("decoder_block_count"),
        "d_kv": head_dim(keys), "d_ff": keys.columns("enc.blk.0.ffn_down.weight"),
        "feed_forward_proj": if is_gated { "gated-gelu" } else { "relu" },
        // The first T5 scales, and its gated successors do not. A saved head does not tell, as it may be a tied copy.
        "scale_decoder_outputs": !is_gated,
        "relative_attention_num_buckets": keys.size("attention.relative_buckets_count"),
        "decoder_start_token_id": keys.get::<u32>("decoder_start_token_id"),
    })
}

pub(super) fn head(keys: &Keys) -> Value {
    const KEY: &str = "pooling_type";
    if let Some(count) = keys.rows("cls.output.weight") {
        let names = keys.get::<&Strings>("classifier.output_labels").filter(|names| names.len() == count);
        let label = |(id, name): (usize, &[u8])| (id.to_string(), String::from_utf8_lossy(name).into());
        let labels = names.map(|names| Map::from_iter(names.iter().enumerate().map(label)));
        return json!({"architectures": [CLASSIFIER], "num_labels": count, "id2label": labels, "pad_token_id": null});
    }
    let pooling = match keys.count(KEY) {
        None => return json!({"architectures": (keys.architecture == "t5encoder").then_some([ENCODER])}),
        Some(1) => "mean",
        Some(2) => "cls",
        Some(3) => "lasttoken",
        Some(_) => {
            keys.invalid(KEY, "without a `cls.output.weight` it must be 1 (mean), 2 (CLS) or 3 (last token)");
            "mean"
        }
    };
    json!({"architectures": [ENCODER], POOLING: pooling})
}
