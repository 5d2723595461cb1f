//! Checkpoints without an adapter.

use penstock_model::{CONFIG, Capacity, Machine, Model};
use penstock_protocol::Folders;
use serde_json::json;

use crate::files::{Files, assert_has, refusal, weights};

/// Asserts that a changed checkpoint has the weights of the recorded one, by these rules, and that it leaves out these
/// tensors with a warning.
#[track_caller]
fn check(name: &str, change: impl FnOnce(Files) -> Files, fallbacks: &[&str], unused: &[&str]) {
    let clean = Files::recorded(name);
    let model = change(clean.clone()).open(None).unwrap();
    assert_has(&model, &weights(&clean.open(None).unwrap()));
    assert_eq!(model.fallbacks(), fallbacks);
    assert_eq!(model.unused_tensors(), unused);
}

#[test]
fn each_weight_is_read_from_the_tensor_of_its_name() {
    let files = Files::recorded("llama-biased");
    assert_has(&files.open(None).unwrap(), &files.values);
}

#[test]
fn any_member_of_a_tied_group_fills_the_rest_and_a_head_with_other_values_stays_apart() {
    let (embedding, head) = ("model.embed_tokens.weight", "lm_head.weight");
    check("llama", |it| it, &["lm_head.weight ← model.embed_tokens.weight: tied"], &[]);
    check("llama", |it| it.with_copy(head, embedding), &[], &[]);
    let rule = "model.embed_tokens.weight ← lm_head.weight: tied";
    check("llama", |it| it.with_copy(head, embedding).without(embedding), &[rule], &[]);
    check("llama-biased", |it| it.set(json!({"tie_word_embeddings": true})), &[], &[]);
}

#[test]
fn the_prefix_is_the_one_that_most_tensors_have() {
    let prefixed = |files: Files| files.renamed(|name| format!("policy.{name}"));
    let rule = "model.* ← policy.model.*: prefix";
    check("llama-biased", prefixed, &[rule], &[]);
    check("llama-biased", |it| prefixed(it).with("model.norm.weight", &[36]), &[rule], &["model.norm.weight"]);
    check("llama-biased", |it| it.renamed(|name| name.replace("model.", "")), &["model.* ← *: prefix"], &[]);

    let twice = |first: &str, second: &str| {
        let files = Files::recorded("llama-biased");
        let copy = |files: Files, name: &String| files.with_copy(&format!("{second}{name}"), &format!("{first}{name}"));
        files.shapes.keys().fold(files.clone().renamed(|name| format!("{first}{name}")), copy).open(None)
    };
    assert!(twice("", "ema.").unwrap().fallbacks().is_empty());
    assert_eq!(twice("policy.", "vision_tower.").unwrap().fallbacks(), [rule]);
    assert!(refusal(twice("policy.", "ema.")).contains(r#"under the prefixes ["ema.model.", "policy.model."]"#));
    // Very long names have no vote.
    assert_eq!(twice("policy.", &"x.".repeat(512)).unwrap().fallbacks(), [rule]);
}

#[test]
fn the_bodys_prefix_is_not_put_before_the_tensors_of_another_modules_folder() {
    let folder = tempfile::tempdir().unwrap();
    let save = |files: &Files, path: &str| files.save(&folder.path().join(path), CONFIG, "model.safetensors");
    save(&Files::recorded("t5-encoder").renamed(|name| format!("student.{name}")), "");
    save(&Files::default().set(json!({"pooling_mode": "cls"})), "Pooling");
    let dense = Files::default().set(json!({"in_features": 20, "out_features": 13, "bias": false}));
    let dense = dense.with("linear.weight", &[13, 20]);
    save(&dense, "Dense");
    let modules = [("Transformer", ""), ("Pooling", "Pooling"), ("Dense", "Dense")];
    let modules =
        modules.map(|(kind, path)| json!({"type": format!("sentence_transformers.models.{kind}"), "path": path}));
    std::fs::write(folder.path().join("modules.json"), json!(modules).to_string()).unwrap();
    let model = Model::open(&Folders::one(folder.path()), None).unwrap();
    assert_eq!(weights(&model)["Dense/linear.weight"], dense.values["linear.weight"]);
}

#[test]
fn older_names_and_tensors_that_need_not_be_saved_are_told_once() {
    let older = |name: &str| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    let rule = "each norm's weight and bias ← gamma and beta: other names";
    check("bert-classifier", |it| it.renamed(older), &[rule], &[]);
    let newer = |name: &str| name.replace("embed_out", "lm_head");
    check("gpt-neox", |it| it.renamed(newer), &["embed_out.weight ← lm_head.weight: other name"], &[]);
    let model = Files::recorded("bart").without("final_logits_bias").open(None).unwrap();
    assert_eq!(model.fallbacks(), ["final_logits_bias ← zeros: not saved"]);
    assert_eq!(weights(&model)["final_logits_bias"], [0.0; 37]);
}

#[test]
fn a_tensor_that_is_left_out_is_named_unless_no_text_passes_through_it() {
    let with = |names: &'static [&str]| |files: Files| names.iter().fold(files, |files, name| files.with(name, &[5]));
    let silent = &["model.rotary_emb.inv_freq", "vision_tower.norm.weight", "multi_modal_projector.bias"];
    check("llama-biased", with(silent), &[], &[]);
    let old_t5 = with(&["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]);
    assert_eq!(old_t5(Files::recorded("t5")).open(None).unwrap().unused_tensors(), [""; 0]);
    // Only a model that pools has no use for a pretraining head.
    check("llama-biased", with(&["cls.bias"]), &[], &["cls.bias"]);
    check("bert-classifier", with(&["cls.bias", "decoder.bias", "other.bias"]), &[], &["other.bias"]);
    let extra = with(&["cls.bias", "model.decoder.other"])(Files::recorded("bart-classifier"));
    assert_eq!(extra.open(None).unwrap().unused_tensors(), ["model.decoder.other"]);
}

#[test]
fn a_refusal_says_what_is_wrong_with_which_tensor() {
    let [llama, tied, bert, bart] = ["llama-biased", "llama", "bert-classifier", "bart"].map(Files::recorded);
    let (norm, stack) = ("model.norm.weight", "model.layers.0.mlp.experts.down_proj");
    let stacked = Files::recorded("mixtral").without("0.block_sparse_moe.experts.0.w2").with(stack, &[3, 36, 44]);
    for (files, words) in [
        (llama.clone().without(norm), "`model.norm.weight` is missing\nCheck that config.json"),
        (llama.clone().with(norm, &[35]), "`model.norm.weight` is [35] where config.json implies [36]\nCheck that"),
        (llama.clone().with(norm, &[0]), "`model.norm.weight` is saved empty, with no values\nSave it again"),
        (Files { integers: norm, ..llama.clone() }, "`model.norm.weight` is of the type I32\nSave the model in"),
        (llama.clone().without("lm_head"), "has no `lm_head.weight`, and config.json does not set"),
        (llama.with("lm_head.lora_A.weight", &[3, 36]), "with its LoRA layers still apart"),
        (tied.without("embed_tokens"), "`lm_head.weight` is missing"),
        (bert.clone().without("pooler.dense.bias"), "model.safetensors has no `bert.pooler.dense.bias`"),
        (bert.clone().without("classifier.bias"), "model.safetensors has no `classifier.bias`"),
        (bert.without("embeddings.LayerNorm.bias"), "`bert.embeddings.LayerNorm.bias` is missing"),
        (bart.with("final_logits_bias", &[1, 30]), "is [1, 30] where config.json implies [1, 37]"),
        (stacked, "is [3, 36, 44] where config.json implies [3, 36, 45]"),
    ] {
        let refusal = refusal(files.open(None));
        assert_eq!(refusal.matches(words).count(), 1, "{words}: {refusal}");
    }
}

#[test]
fn three_faults_of_a_kind_are_spelled_out_and_the_others_counted() {
    let missing = |parts: &[&str]| {
        let files = parts.iter().fold(Files::recorded("llama"), |files, part| files.without(part));
        let refusal = refusal(files.open(None));
        let more = refusal.lines().find_map(|line| line.split_once(", and so are ")).map(|(_, more)| more.to_owned());
        (refusal.matches("is missing").count(), more)
    };
    assert_eq!(missing(&["0.mlp"]), (3, None));
    assert_eq!(missing(&["0.mlp", "q_proj"]), (3, Some("2 more".into())));
}

#[test]
fn a_weight_that_every_shard_holds_whole_is_counted_for_each() {
    let open = || Files::recorded("qwen4-moe").open(None).unwrap();
    let by_shard = open().shard_weight_bytes(2);
    assert_eq!(by_shard, [0, 1].map(|rank| open().for_shard(rank, 2).weight_bytes()));
    let spare_bytes = |shards, on_gpu| {
        Capacity::of(&open(), None, None, Machine { memory: 1 << 30, shards, on_gpu }).unwrap().spare_bytes
    };
    assert_eq!(spare_bytes(2, false), (1 << 30) - by_shard[0] - by_shard[1]);
    assert_eq!(spare_bytes(2, true), (1 << 30) - by_shard[0].max(by_shard[1]));
    assert!(spare_bytes(2, false) < spare_bytes(1, false));
}
