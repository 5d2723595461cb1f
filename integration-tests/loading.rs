//! Checkpoints as people save them serve like the clean one, and broken ones are refused with their cause.

use serde_json::json;

use crate::parity;
use crate::support::{Launch, Tiny, assert_mentions, list};

/// Returns the log of the start.
fn serves(name: &str, change: impl FnOnce(&Tiny)) -> String {
    let tiny = Tiny::new(name);
    change(&tiny);
    let server = tiny.launch().start();
    parity::check(&server, &list(&tiny.recording["cases"])[..2], 2e-3);
    server.start_log.clone()
}

#[track_caller]
fn refused(name: &str, words: &[&str], change: impl FnOnce(&Tiny)) {
    let tiny = Tiny::new(name);
    change(&tiny);
    assert_mentions(&tiny.launch().refusal(), words);
}

fn stored_as(tiny: &Tiny, old: &str, new: &[&str]) {
    tiny.rename(|name| if name == old { new.iter().map(|it| it.to_string()).collect() } else { vec![name.into()] });
}

#[test]
fn any_member_of_a_tied_group_fills_the_rest() {
    let log = serves("t5", |tiny| stored_as(tiny, "shared.weight", &["lm_head.weight"]));
    assert_mentions(&log, &["encoder.embed_tokens.weight ← lm_head.weight: tied"]);
    let all = ["shared.weight", "lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"];
    serves("t5", |tiny| stored_as(tiny, "shared.weight", &all));
}

#[test]
fn a_stored_head_wins_over_a_config_that_ties_it() {
    serves("llama-biased", |tiny| tiny.set("config.json", json!({"tie_word_embeddings": true})));
}

#[test]
fn prefixes_are_found_whatever_added_or_dropped_them() {
    serves("gpt2", |tiny| tiny.rename(|name| vec![name.replace("transformer.", "")]));
    serves("bart", |tiny| tiny.rename(|name| vec![format!("module._orig_mod.{name}")]));
    serves("llama-biased", |tiny| {
        tiny.rename(|name| vec![format!("policy.{}", name.replace("model.", "model._orig_mod."))])
    });
}

#[test]
fn split_weights_load_by_their_index_and_leftovers_are_not_read() {
    serves("llama", |tiny| {
        let file_of = |name: &str| format!("part-{}.safetensors", name.len() % 2);
        for file in ["part-0.safetensors", "part-1.safetensors"] {
            tiny.save(file, &tiny.tensors.clone().into_iter().filter(|(name, _)| file_of(name) == file).collect());
        }
        let map: serde_json::Map<_, _> = tiny.tensors.keys().map(|name| (name.clone(), file_of(name).into())).collect();
        tiny.set("model.safetensors.index.json", json!({"weight_map": map}));
        tiny.write("consolidated.safetensors", "not tensors");
        tiny.remove("model.safetensors");
    });
}

#[test]
fn older_spellings_nulls_and_byte_order_marks_read_as_clean_files_do() {
    serves("llama", |tiny| {
        tiny.set(
            "config.json",
            json!({"rope_parameters": null, "rope_theta": 1e4, "rope_scaling": null, "head_dim": null}),
        );
        tiny.set("tokenizer.json", json!({"truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0}}));
        for file in ["config.json", "generation_config.json", "tokenizer.json"] {
            tiny.write(file, format!("\u{feff}{}\r\n", std::fs::read_to_string(tiny.path(file)).unwrap()));
        }
    });
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    assert_mentions(&Launch::new("build/models/final").refusal(), &["build/models/final", "does not exist"]);
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        refused("llama", &[file], |tiny| tiny.remove(file));
        refused("llama", &[file], |tiny| tiny.write(file, "<html>Sign in</html>"));
    }
    refused("llama", &["model.safetensors", "git lfs pull"], |tiny| {
        tiny.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 9\n");
    });
    refused("llama", &["model.safetensors", "9000 bytes"], |tiny| {
        tiny.write("model.safetensors", &std::fs::read(tiny.path("model.safetensors")).unwrap()[..9000]);
    });
}

#[test]
fn weights_that_do_not_fit_the_config_are_refused_with_all_their_faults() {
    refused(
        "llama-biased",
        &["lm_head.weight", "tie_word_embeddings", "[45, 36]", "[64, 36]", "model.layers.2."],
        |tiny| {
            stored_as(tiny, "lm_head.weight", &[]);
            tiny.set("config.json", json!({"intermediate_size": 64, "num_hidden_layers": 3}));
        },
    );
    refused("llama", &["more than once", "ema.", "student."], |tiny| {
        tiny.rename(|name| vec![format!("ema.{name}"), format!("student.{name}")]);
    });
}

#[test]
fn weights_for_more_layers_than_the_config_has_are_not_dropped_in_silence() {
    let tiny = Tiny::new("llama");
    tiny.set("config.json", json!({"num_hidden_layers": 1}));
    assert_mentions(&tiny.launch().start().start_log, &["not used", "model.layers.1."]);
}

#[test]
fn a_config_that_is_wrong_or_not_implemented_is_refused_by_its_field() {
    for (fields, words) in [
        (json!({"model_type": "deepfm"}), ["deepfm", "llama"]),
        (json!({"hidden_act": "mish"}), ["hidden_act", "mish"]),
        (json!({"num_attention_heads": 0}), ["num_attention_heads", "from 1"]),
        (json!({"num_key_value_heads": 4}), ["6 query heads", "4 key heads"]),
        (json!({"hidden_size": "big"}), ["hidden_size", "big"]),
        (json!({"quantization_config": {"quant_method": "gptq"}}), ["quantization_config", "gptq"]),
    ] {
        refused("llama", &words, |tiny| tiny.set("config.json", fields));
    }
    refused("t5", &["generation_config.json", "num_beam_groups"], |tiny| {
        tiny.set("generation_config.json", json!({"num_beam_groups": 2}))
    });
    refused("t5", &["forced_bos_token_id", "999"], |tiny| {
        tiny.set("generation_config.json", json!({"forced_bos_token_id": 999}))
    });
}
