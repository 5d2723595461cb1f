//! GGUF files that are not served, and what is said of them.

use penstock_gguf::{TensorType, Writer};
use penstock_model::Model;
use penstock_protocol::Folders;

use super::files::TinyGguf;
use crate::support::assert_mentions;

#[track_caller]
fn refused(name: &str, change: impl Fn(&mut Writer), words: &[&str]) {
    let mut tiny = TinyGguf::new(name, |_| true);
    change(&mut tiny.writer);
    let Err(error) = Model::open(&Folders::of_gguf(tiny.save()), None) else { panic!("it opens: {words:?}") };
    assert_mentions(&format!("{} {}", error.cause, error.remedy), words);
}

#[test]
fn a_file_that_is_no_model_of_ours_is_named_for_what_it_is() {
    refused("llama", |it| _ = it.set("general.architecture", "rwkv7"), &["\"rwkv7\"", "qwen3moe"]);
    refused("llama", |it| _ = it.set("general.architecture", "clip"), &["tiny.gguf is an `mmproj` file"]);
    refused("llama", |it| _ = it.set("general.type", "adapter"), &["LoRA adapter", "PEFT"]);
    refused("llama", |it| _ = it.set("general.type", "imatrix"), &["importance matrix"]);
    refused("llama", |it| it.tensors.clear(), &["has no tensors"]);
    refused("roberta-classifier", |it| it.tensors.retain(|name, _| name != "cls.weight"), &["without the pooler"]);
}

#[test]
fn metadata_that_would_change_the_result_is_followed_or_refused() {
    refused("llama", |it| _ = it.set("llama.attention.causal", false), &["`llama.attention.causal` to false"]);
    refused("llama", |it| _ = it.set("prism.hadamard.version", 1), &["prism.hadamard.version", "rotated"]);
    refused("llama", |it| _ = it.set("llama.rope.scaling.type", "longrope"), &["left its factors out"]);
    refused("llama", |it| _ = it.set("llama.rope.scaling.type", "spiral"), &["\"spiral\"", "does not implement"]);
    refused("llama", |it| _ = it.set("llama.rope.dimension_count", 8), &["dimension_count` to 8", "rotates 16"]);
    refused("qwen3", |it| _ = it.set("qwen3.pooling_type", 4), &["pooling_type` to 4", "cls.output.weight"]);
    refused("deepseek-v3", |it| _ = it.set("deepseek2.expert_gating_func", 4), &["expert_gating_func` to 4"]);
    refused("glm4", |it| _ = it.set("glm4.rope.dimension_sections", vec![2_i64, 2, 2]), &["dimension_sections"]);
}

#[test]
fn a_missing_or_absurd_size_is_named() {
    refused("llama", |it| _ = it.values.remove("llama.embedding_length"), &["has no `llama.embedding_length`"]);
    refused("llama", |it| _ = it.set("llama.block_count", u32::MAX), &["block_count` to 4294967295"]);
    refused("llama", |it| _ = it.set("llama.attention.head_count", 0), &["head_count` to 0"]);
    refused("llama", |it| _ = it.set("llama.context_length", "long"), &["context_length` to \"long\""]);
    refused("gemma4", |it| _ = it.set("gemma4.attention.head_count_kv", vec![2_i64]), &["each of the 4 layers"]);
}

#[test]
fn every_tensor_is_there_fits_and_is_used() {
    refused("llama", |it| _ = it.tensors.remove("blk.1.attn_v.weight"), &["`blk.1.attn_v.weight` is missing"]);
    refused("llama", |it| _ = it.set("llama.attention.head_count_kv", 4), &["attn_k.weight` is [32, 64]", "[64, 64]"]);
    refused("llama-fused", |it| _ = it.set("llama.attention.head_count_kv", 1), &["attn_qkv.weight` is [192, 64]"]);
    refused("llama", |it| _ = it.floats("blk.0.attn_q_norm.weight", &[1], &[1.0]), &["has `blk.0.attn_q_norm.weight`"]);
    refused("llama", |it| _ = it.floats("blk.0.attn_q.scale", &[1], &[2.0]), &["has `blk.0.attn_q.scale`"]);
}

#[test]
fn a_type_that_is_not_read_is_named_when_the_server_starts() {
    let mut tiny = TinyGguf::new("llama", |_| true);
    tiny.writer.tensor("blk.0.ffn_up.weight", &[1, 256], TensorType::IQ2_XXS, vec![0; 66]);
    assert_mentions(&tiny.launch().refusal(), &["`blk.0.ffn_up.weight` is of the type IQ2_XXS", "Q4_K"]);
}
