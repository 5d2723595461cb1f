//! What Qwen4's n-gram embeddings and indexer need besides `parity` and `hybrids`.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Launch, Tiny, assert_mentions};

/// Saves the tensors, and these `integers` in the n-gram embedding of each layer that they name.
fn save_with(tiny: &Tiny, integers: &[(usize, &str, &[i64])]) {
    let floats = tiny.tensors.iter().map(|(name, (shape, values))| {
        (name.clone(), TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    let integers = integers.iter().map(|(layer, name, values)| {
        let view = TensorView::new(Dtype::I64, vec![values.len()], bytemuck::cast_slice(values)).unwrap();
        (format!("model.layers.{layer}.ple.ple_embedding.{name}"), view)
    });
    tiny.write("model.safetensors", safetensors::serialize(floats.chain(integers), None).unwrap());
}

fn inspect(tiny: &Tiny) -> Value {
    serde_json::from_str(&Launch::inspect(tiny.folder()).flags("--json").output().1).unwrap()
}

#[test]
fn saved_multipliers_count_and_saved_sizes_must_be_the_configs() {
    let tiny = Tiny::new("qwen4-moe");
    // These are the multipliers of the default seed, which the recording has.
    let first: &[i64] = &[186_386_646_526_146_827, 228_257_368_272_214_859, 78_684_143_988_666_589];
    let last: &[i64] = &[27_949_009_645_030_687, 211_002_540_669_302_099, 146_060_382_445_647_295];
    tiny.set("config.json", json!({"seed": 1}));
    let sizes = (0, "ngram_heads_vocab_sizes", &[23, 29, 31, 37, 41, 43][..]);
    save_with(&tiny, &[(0, "layer_multipliers", first), (2, "layer_multipliers", last), sizes]);
    tiny.assert_served_by(&tiny.launch().start());

    save_with(&tiny, &[(2, sizes.1, sizes.2)]);
    assert_mentions(
        &inspect(&tiny).to_string(),
        &["layers.2.ple.ple_embedding.ngram_heads_vocab_sizes", "ngram_vocab_size_base"],
    );
}

#[test]
fn a_table_may_be_saved_whole() {
    let mut tiny = Tiny::new("qwen4-moe");
    for table in [0, 2].map(|layer| format!("model.layers.{layer}.ple.ple_embedding.ngram_embedding")) {
        let parts =
            [0, 1, 2].map(|part| tiny.tensors.remove(&format!("{table}.shard_{part}.weight")).unwrap().1).concat();
        tiny.tensors.insert(format!("{table}.weight"), (vec![parts.len() / 5, 5], parts));
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.assert_served_by(&tiny.launch().flags("--num-shard 2").start());
}

#[test]
fn the_cache_holds_one_index_key_for_each_group() {
    // One layer has two KV heads of 16, and an index key of 18 for four tokens. That is rounded up.
    let report = inspect(&Tiny::new("qwen4-moe"));
    let float32 = report["memory"].as_array().unwrap().iter().find(|it| it["dtype"] == "float32").unwrap();
    assert_eq!(float32["cache_bytes_per_token"], (2 * 2 * 16 + 5) * 4);
}

#[test]
fn settings_that_do_not_fit_together_are_refused_by_name() {
    for (field, value) in [
        ("indexer_kv_heads", json!(2)),
        ("indexer_budget", json!(18)),
        ("indexer_head_dim", json!(8)),
        ("ple_layer_ids", json!([0])),
        ("ple_embed_dim", json!(31)),
        ("ngram_size", json!(1)),
        ("eos_token_id", Value::Null),
    ] {
        let tiny = Tiny::new("qwen4-moe");
        tiny.set("config.json", json!({field: value}));
        assert_mentions(inspect(&tiny)["cause"].as_str().unwrap(), &[field]);
    }
}
