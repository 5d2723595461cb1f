//! Checkpoints as people save them serve like the clean one, and broken ones are refused with their cause.

use serde_json::json;

use crate::support::{Launch, Tiny, assert_mentions};

/// Returns the log of the start.
fn serves(name: &str, change: impl FnOnce(&Tiny)) -> String {
    let tiny = Tiny::new(name);
    change(&tiny);
    let server = tiny.launch().start();
    tiny.assert_served_by(&server);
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
fn a_trainers_wrappers_are_stripped_wherever_they_stand() {
    let wrapped = |name: &str| {
        let name = name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp");
        format!("_forward_module.{}", name.replace("attn.", "attn._orig_mod.").replace("head.", "head.module."))
    };
    let log = serves("llama-biased", |tiny| tiny.rename(|name| vec![wrapped(name)]));
    assert_mentions(&log, &["_checkpoint_wrapped_module.*: wrapper"]);
    serves("llama", |tiny| tiny.rename(|name| vec![name.into(), wrapped(name)]));
    refused("llama", &["model.norm.weight", "more than once"], |tiny| {
        let mut tensors = tiny.tensors.clone();
        tensors.insert("module.model.norm.weight".into(), (vec![36], vec![1.0; 36]));
        tiny.save("model.safetensors", &tensors);
    });
}

#[test]
fn a_whole_file_beside_shards_serves_only_if_they_agree() {
    let with_whole = |tiny: &Tiny, last: Option<f32>| {
        let mut tensors = tiny.tensors.clone();
        last.into_iter().for_each(|value| tensors.get_mut("model.norm.weight").unwrap().1[35] = value);
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
        tiny.split();
        tiny.save("model.safetensors", &tensors);
    };
    serves("llama", |tiny| with_whole(tiny, None));
    let words = ["both model.safetensors", "model.safetensors.index.json", "model.norm.weight"];
    refused("llama", &words, |tiny| with_whole(tiny, Some(3.0)));
    refused("llama", &["both pytorch_model.bin", "pytorch_model.bin.index.json"], |tiny| {
        with_whole(tiny, Some(3.0));
        for end in ["", ".index.json"] {
            let [old, new] = ["model.safetensors", "pytorch_model.bin"].map(|file| tiny.path(&format!("{file}{end}")));
            std::fs::rename(old, new).unwrap();
        }
    });
    // This is what transformers leaves when the whole file is the later save.
    serves("llama", |tiny| {
        with_whole(tiny, None);
        ["part-0.safetensors", "part-1.safetensors"].iter().for_each(|file| tiny.remove(file));
    });
}

#[test]
fn weights_that_were_never_gathered_are_called_empty() {
    refused("llama", &["model.safetensors", "no tensors"], |tiny| tiny.save("model.safetensors", &[].into()));
    refused("llama", &["saved empty", "ZeRO-3"], |tiny| {
        tiny.save("model.safetensors", &tiny.tensors.keys().map(|name| (name.clone(), (vec![0], vec![]))).collect());
    });
}

#[test]
fn split_weights_load_by_their_index_and_leftovers_are_not_read() {
    serves("llama", |tiny| {
        tiny.split();
        tiny.write("consolidated.safetensors", "not tensors");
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
        (json!({"is_causal": false}), ["is_causal", "false"]),
        (json!({"per_layer_config": {"0": {"sliding_window": 4}}}), ["per_layer_config", "all layers of llama"]),
        (json!({"transformers_weights": "tuned.safetensors"}), ["transformers_weights", "Rename"]),
        (json!({"hidden_size": "big"}), ["hidden_size", "big"]),
        (json!({"quantization_config": {"quant_method": "hqq"}}), ["quantization_config", "hqq"]),
    ] {
        refused("llama", &words, |tiny| tiny.set("config.json", fields));
    }
    refused("olmo3", &["rope_parameters", "`full_attention`"], |tiny| {
        tiny.set("config.json", json!({"rope_parameters": {"rope_type": "linear", "factor": 2}}))
    });
    refused("t5", &["generation_config.json", "num_beam_groups"], |tiny| {
        tiny.set("generation_config.json", json!({"num_beams": 4, "num_beam_groups": 2}))
    });
    refused("t5", &["forced_bos_token_id", "999"], |tiny| {
        tiny.set("generation_config.json", json!({"forced_bos_token_id": 999}))
    });
}

#[test]
fn other_spellings_of_a_config_mean_what_they_do_in_transformers() {
    serves("falcon-alibi", |tiny| tiny.set("config.json", json!({"parallel_attn": null, "multi_query": null})));
    let rope = json!({"full_attention": {"rope_type": "proportional"}, "sliding_attention": {"rope_theta": 1e4}});
    serves("lfm3", |tiny| tiny.set("config.json", json!({"rope_parameters": rope, "partial_rotary_factor": 0.5})));
    let classes = json!({"AutoModelForCausalLM": "modeling.Qwen3_5ForCausalLM"});
    serves("qwen3-5", |tiny| tiny.set("config.json", json!({"auto_map": classes})));
}

#[test]
fn torchs_two_formats_load_without_running_their_pickles() {
    serves("t5", |tiny| tiny.pickle("zip"));
    assert_mentions(&serves("t5", |tiny| tiny.pickle("old")), &["state_dict.*: prefix"]);
    refused("t5", &["pytorch_model.bin", "no state dict"], |tiny| {
        tiny.pickle("old");
        let bytes = std::fs::read(tiny.path("pytorch_model.bin")).unwrap();
        let magic = &bytes[..15];
        let call = format!(
            "cos\nmkdir\n(X{}\0\0\0{}tR.",
            char::from(tiny.path("ran").as_os_str().len() as u8),
            tiny.path("ran").display()
        );
        tiny.write("pytorch_model.bin", [magic, b"N.N.", call.as_bytes(), b"]."].concat());
    });
    for format in ["zip", "old"] {
        refused("t5", &["pytorch_model.bin", "60000 bytes"], |tiny| {
            tiny.pickle(format);
            tiny.write("pytorch_model.bin", &std::fs::read(tiny.path("pytorch_model.bin")).unwrap()[..60_000]);
        });
    }
}

#[test]
fn a_bare_state_dict_of_transformers_5_loads_with_its_own_names() {
    serves("gpt-neox", |tiny| stored_as(tiny, "embed_out.weight", &["lm_head.weight"]));
    serves("mixtral", |tiny| {
        let mut tensors = tiny.tensors.clone();
        for layer in 0..2 {
            let old = |rest: String| format!("model.layers.{layer}.block_sparse_moe.{rest}.weight");
            let mut stack = |names: &[&str], shape: Vec<usize>| {
                let all = (0..3).flat_map(|expert| names.iter().map(move |name| format!("experts.{expert}.{name}")));
                (shape, all.flat_map(|name| tensors.remove(&old(name)).unwrap().1).collect::<Vec<f32>>())
            };
            let stacked = [
                ("experts.gate_up_proj", stack(&["w1", "w3"], vec![3, 90, 36])),
                ("experts.down_proj", stack(&["w2"], vec![3, 36, 45])),
            ];
            let router = ("gate.weight", tensors.remove(&old("gate".into())).unwrap());
            tensors.extend(
                stacked.into_iter().chain([router]).map(|(name, it)| (format!("model.layers.{layer}.mlp.{name}"), it)),
            );
        }
        tiny.save("model.safetensors", &tensors);
    });
}

#[test]
fn older_configs_of_other_families_mean_the_same() {
    let older = |fields: serde_json::Value| |tiny: &Tiny| tiny.set("config.json", fields);
    serves("gpt-neox", older(json!({"rope_parameters": null, "rotary_pct": 0.5, "rotary_emb_base": 10_000})));
    serves(
        "llama-linear",
        older(
            json!({"rope_parameters": {"rope_type": "default"}, "rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 3}}),
        ),
    );
    serves(
        "gemma3",
        older(
            json!({"rope_parameters": null, "layer_types": null, "sliding_window_pattern": 3, "rope_local_base_freq": 1e4}),
        ),
    );
    serves("gpt2", older(json!({"n_head": 6, "num_attention_heads": 3})));
    serves("phi3", older(json!({"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}})));
    serves("gemma3", |tiny| {
        tiny.write("config.json", json!({"model_type": "gemma3", "text_config": tiny.recording["config"]}).to_string());
        tiny.rename(|name| vec![format!("language_model.{name}")]);
    });
    serves("llama", |tiny| {
        let text =
            std::fs::read_to_string(tiny.path("config.json")).unwrap().replacen('{', r#"{"best_loss": Infinity,"#, 1);
        tiny.write(
            "config.json",
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(),
        );
    });
}

#[test]
fn multimodal_models_serve_text_as_they_are_published() {
    let is_quiet = |log: String| assert!(!log.contains("not used"), "{log}");
    is_quiet(serves("qwen2-5-vl", |tiny| {
        tiny.write("config.json", tiny.recording["config"]["text_config"].to_string());
        let rope = json!({"type": "mrope", "mrope_section": [1, 1, 1]});
        tiny.set("config.json", json!({"model_type": "qwen2_vl", "rope_parameters": null, "rope_scaling": rope}));
    }));
    is_quiet(serves("gemma4", |tiny| {
        let mut text = tiny.recording["config"]["text_config"].clone();
        text.as_object_mut().unwrap().remove("per_layer_config");
        (text["global_head_dim"], text["use_bidirectional_attention"]) = (20.into(), "vision".into());
        tiny.set("config.json", json!({"text_config": text}));
        // The last layer reads another's keys, and is published with weights for its own.
        tiny.rename(|name| {
            let unread = name.contains(".1.self_attn.k_").then(|| name.replace(".1.", ".4."));
            unread.into_iter().chain([name.into()]).collect()
        });
    }));
    for name in ["idefics3", "mistral3", "qwen3-vl"] {
        is_quiet(serves(name, |tiny| tiny.remove("generation_config.json")));
    }
}

#[test]
fn hybrid_models_serve_as_they_are_published() {
    let log = serves("qwen3-5-moe", |tiny| {
        let predicts_ahead = |name: &str| name.split_once("layers.1.").map(|(_, rest)| format!("mtp.layers.0.{rest}"));
        tiny.rename(|name| predicts_ahead(name).into_iter().chain([name.into()]).collect());
    });
    // The head lacks its own tensors, which is worth a line of the log. Only the missing image processor is a warning.
    let warns_of_more = log.lines().any(|line| line.contains("WARN") && !line.contains("images are refused"));
    assert!(log.contains("the MTP head is not used") && !warns_of_more, "{log}");
    let older = |fields: serde_json::Value| |tiny: &Tiny| tiny.set("config.json", fields);
    serves("qwen3-next", older(json!({"layer_types": null, "full_attention_interval": 2})));
    let lfm2 = json!({"layer_types": null, "full_attn_idxs": [1], "intermediate_size": 1, "block_ff_dim": 45});
    serves("lfm2", older(lfm2));
    let pattern = json!({
        "layers_block_type": null, "hybrid_override_pattern": "M--*M", "time_step_limit": [0, "Infinity"],
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
    });
    serves("nemotron-h", older(pattern));
}

#[test]
fn a_switch_of_one_family_is_refused_by_its_name() {
    for (name, field, value) in [
        ("gemma4-unshared", "use_bidirectional_attention", json!("all")),
        ("gemma4-unshared", "num_kv_shared_layers", json!(4)),
        ("gemma4-unshared", "vocab_size_per_layer_input", json!(30)),
        ("gemma4-unshared", "per_layer_config", json!({"1": {"sliding_window": 8}})),
        ("gemma4-unshared", "per_layer_config", json!({"1": {"head_dim": 20}})),
        ("qwen3-5", "output_gate_type", json!("sigmoid")),
        ("qwen3-5", "linear_num_key_heads", json!(4)),
        ("qwen3-5", "linear_key_head_dim", json!(513)),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention", "conv"])),
        ("lfm2", "conv_L_cache", json!(66)),
        ("nemotron-h", "time_step_limit", json!([1, 0.5])),
        ("nemotron-h", "layers_block_type", json!([])),
        ("granite-hybrid", "mamba_n_heads", json!(7)),
        ("falcon-grouped", "parallel_attn", json!(false)),
        ("mistral3", "text_config", json!({"model_type": "t5"})),
    ] {
        refused(name, &[field], |tiny| tiny.set("config.json", json!({field: value})));
    }
}

#[test]
fn faults_in_several_fields_and_files_are_all_named_at_once() {
    refused(
        "llama",
        &["hidden_act", "rope_type", "part-0.safetensors", "part-1.safetensors", "tokenizer.json"],
        |tiny| {
            tiny.split();
            tiny.set("config.json", json!({"hidden_act": "mish", "rope_scaling": {"rope_type": "cubic"}}));
            ["part-0.safetensors", "part-1.safetensors", "tokenizer.json"].iter().for_each(|file| tiny.remove(file));
        },
    );
    refused("llama", &["auto_map", "own Python code"], |tiny| {
        tiny.set("config.json", json!({"auto_map": {"AutoModelForCausalLM": "modeling_mine.MyForCausalLM"}}));
    });
    refused("llama", &["../elsewhere", "outside"], |tiny| {
        tiny.split();
        tiny.set("model.safetensors.index.json", json!({"weight_map": {"a": "../elsewhere"}}));
    });
}

#[test]
fn a_tokenizer_larger_than_the_table_fails_only_the_prompts_that_go_past_it() {
    let tiny = Tiny::new("llama");
    tiny.set("tokenizer_config.json", json!({"added_tokens_decoder": {"37": {"content": "<new>"}}}));
    let server = tiny.launch().start();
    tiny.assert_served_by(&server);
    let refusal = server.post("/generate", &json!({"inputs": "t5 <new>"}));
    assert_eq!(refusal.status(), 422);
    assert_mentions(&refusal.text().unwrap(), &["token id 37", "below 37"]);
}

#[test]
fn inspect_tells_how_a_model_would_load_or_why_it_cannot() {
    let tiny = Tiny::new("t5");
    tiny.rename(|name| {
        if name == "shared.weight" { vec![name.into(), "value_head.weight".into()] } else { vec![name.into()] }
    });
    let inspect = |flags: &str| Launch::inspect(tiny.folder()).flags(flags).output();
    let (ok, text) = inspect("");
    assert!(ok);
    insta::assert_snapshot!(text.replace(tiny.folder().to_str().unwrap(), "FOLDER"));
    let report: serde_json::Value = serde_json::from_str(&inspect("--json").1).unwrap();
    assert_eq!([&report["architecture"], &report["unused_tensors"]], [&json!("t5"), &json!(["value_head.weight"])]);

    tiny.remove("model.safetensors");
    let (ok, refusal) = inspect("--json");
    let refusal: serde_json::Value = serde_json::from_str(&refusal).unwrap();
    assert!(!ok && refusal["ok"] == false && !inspect("").0);
    assert_mentions(refusal["cause"].as_str().unwrap(), &["no weights", "pytorch_model.bin"]);
}

#[test]
fn a_null_size_is_named_whether_its_default_fits_or_not() {
    let tiny = Tiny::new("t5");
    tiny.set("config.json", json!({"relative_attention_max_distance": null}));
    assert_mentions(&tiny.launch().start().start_log, &["`relative_attention_max_distance` is null", "128"]);
    tiny.set("config.json", json!({"d_model": null}));
    assert_mentions(&tiny.launch().refusal(), &["[37, 512]", "`d_model` is null, so the default 512", "trained with"]);
}
