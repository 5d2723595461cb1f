//! Adapters, against PEFT's formulas in plain loops.

use std::collections::BTreeMap;

use penstock_model::spec::{Part, Role, View};
use serde_json::{Value, json};

use crate::files::{Files, Weights, assert_has, recorded_models, refusal, weights};

const UP: &str = "model.layers.0.mlp.up_proj";
const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
const RANK: usize = 4;
/// `lora_alpha` over the rank.
const SCALE: f32 = 1.5;

/// A base, an adapter for it, and the weights that they should come to.
#[derive(Clone)]
struct Case {
    base: Files,
    adapter: Files,
    expected: Weights,
}

impl Case {
    fn new(base: &str, fields: Value) -> Self {
        Self::on(Files::recorded(base), fields)
    }

    fn on(base: Files, fields: Value) -> Self {
        let adapter = Files::default().set(json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 6})).set(fields);
        Self { expected: weights(&base.open(None).unwrap()), base, adapter }
    }

    fn change(self, change: impl FnOnce(Files) -> Files) -> Self {
        Self { adapter: change(self.adapter), ..self }
    }

    fn with(self, name: &str, shape: &[usize]) -> Self {
        self.change(|adapter| adapter.with(name, shape))
    }

    fn weight(&mut self, module: &str) -> &mut Vec<f32> {
        self.expected.get_mut(&format!("{module}.weight")).unwrap()
    }

    /// Saves factors for `module`, and adds their product to its weight, in which one step along the outputs and one
    /// along the inputs have these `strides`.
    fn factors(self, module: &str, roles: [&str; 2], size: [usize; 2], strides: [usize; 2], scale: f32) -> Self {
        let ([a, b], [outputs, inputs]) = (roles.map(|role| format!("{module}.{role}")), size);
        let mut case = self.with(&a, &[RANK, inputs]).with(&b, &[outputs, RANK]);
        let [a, b] = [a, b].map(|name| case.adapter.values[&name].clone());
        let weight = case.weight(module);
        for (output, input) in (0..outputs * inputs).map(|at| (at / inputs, at % inputs)) {
            let product: f32 = (0..RANK).map(|k| b[output * RANK + k] * a[k * inputs + input]).sum();
            weight[output * strides[0] + input * strides[1]] += scale * product;
        }
        case
    }

    fn lora(self, module: &str, size: [usize; 2], scale: f32) -> Self {
        self.factors(module, ["lora_A.weight", "lora_B.weight"], size, [size[1], 1], scale)
    }

    /// Saves factors for the stacked experts that `part` is the last of, which is the one that is compared.
    fn last_of_stacked(self, part: &Part) -> Self {
        let (&[experts, rows, columns], name) = (&part.shape[..], part.whole_names().last().unwrap()) else {
            panic!("{} is no stack of matrices", part.name)
        };
        let module = name.replace(".gate_up_proj", ".base_layer").replace(".down_proj", "");
        let [a, b] = ["A", "B"].map(|role| format!("{module}.lora_{role}.weight"));
        let mut case = self.with(&a, &[experts * RANK, columns]).with(&b, &[rows, RANK * experts]);
        let ([a, b], last) = ([a, b].map(|name| &case.adapter.values[&name]), experts - 1);
        for (at, value) in case.expected.get_mut(&part.name).unwrap().iter_mut().enumerate() {
            let term =
                |k| b[(at / columns * RANK + k) * experts + last] * a[(last * RANK + k) * columns + at % columns];
            *value += SCALE * (0..RANK).map(term).sum::<f32>();
        }
        case
    }

    fn llama(base: &str, fields: Value) -> Self {
        Self::new(base, fields).lora(UP, [45, 36], SCALE)
    }

    /// Saves a whole table, which should take the place of the `modules`' weights.
    fn copy(self, name: &str, shape: [usize; 2], modules: &[&str]) -> Self {
        let mut case = self.with(name, &shape);
        let values = case.adapter.values[name].clone();
        modules.iter().for_each(|module| case.weight(module).clone_from(&values));
        case
    }

    /// Saves trained rows for a `module`, which should take the place of the `tokens`' rows in the `tables`.
    fn rows(mut self, module: &str, tokens: &[usize], tables: &[&str]) -> Self {
        let (name, width) = (format!("{module}.token_adapter.trainable_tokens_delta"), self.weight(HEAD).len() / 37);
        self = self.with(&name, &[tokens.len(), width]);
        for (token, row) in tokens.iter().zip(self.adapter.values[&name].clone().chunks(width)) {
            tables.iter().for_each(|table| self.weight(table)[token * width..][..width].copy_from_slice(row));
        }
        self
    }

    #[track_caller]
    fn check(&self) {
        let model = self.base.open(Some(&self.adapter)).unwrap();
        assert_has(&model, &self.expected);
        assert!(model.fallbacks()[0].ends_with("tensors ← adapter_model.safetensors: merged"));
        assert!(model.unused_tensors().is_empty(), "{:?}", model.unused_tensors());
    }

    #[track_caller]
    fn refused(&self, words: &str) {
        let refusal = refusal(self.base.open(Some(&self.adapter)));
        assert_eq!(refusal.matches(words).count(), 1, "{words}: {refusal}");
    }
}

#[test]
fn the_product_of_the_factors_is_scaled_by_the_alpha_for_its_module_and_added() {
    let weight = ["up_proj.weight"];
    for (fields, scale) in [
        (json!({"init_lora_weights": "Gaussian", "use_new_lora": false}), SCALE),
        (json!({"use_rslora": true}), 3.0),
        (json!({"r": 8, "rank_pattern": {"up_proj": RANK}, "alpha_pattern": {"proj": 1, "up_proj": 10}}), 2.5),
        (json!({"target_parameters": weight, "alpha_pattern": {"up_proj": 1, "up_proj.weight": 10}}), 2.5),
    ] {
        Case::new("llama", fields).lora(UP, [45, 36], scale).check();
    }
    // This head has more rows than two tasks merge.
    let base = Files::recorded("llama").set(json!({"vocab_size": 300})).with("model.embed_tokens.weight", &[300, 36]);
    Case::on(base, json!({})).lora(HEAD, [300, 36], SCALE).check();
}

#[test]
fn every_family_takes_an_adapter_on_all_its_linear_layers() {
    for name in recorded_models() {
        let mut case = Case::new(&name, json!({"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}));
        let spec = case.base.open(None).unwrap().spec;
        let is_linear = |role| !matches!(role, Role::TokenEmbedding | Role::PositionEmbedding);
        let slots = spec.network.slots().matrices.into_iter().filter(|slot| is_linear(slot.role));
        let parts = slots.flat_map(|slot| slot.parts).filter(|part| !spec.tied.contains(&part.name));
        // Whisper's convolutions run as matmuls, and are no linear layers to PEFT.
        let parts = parts.filter(|part| !part.name.contains("encoder.conv"));
        for part in BTreeMap::from_iter(parts.map(|part| (part.name.clone(), part))).into_values() {
            let (module, roles) = (part.name.trim_end_matches(".weight"), ["lora_A.weight", "lora_B.weight"]);
            case = match part.shape[..] {
                [inputs, outputs] if part.views.first() == Some(&View::Transposed) => {
                    case.factors(module, roles, [outputs, inputs], [1, outputs], SCALE)
                }
                [outputs, inputs] => case.lora(module, [outputs, inputs], SCALE),
                _ => case.last_of_stacked(&part),
            };
        }
        // A failure shows what was printed.
        println!("{name}");
        case.check();
    }
}

#[test]
fn a_table_that_is_saved_in_parts_takes_the_factors_of_the_whole() {
    let table = "model.layers.0.ple.ple_embedding.ngram_embedding";
    let mut case = Case::new("qwen4-moe", json!({}));
    let parts = [0, 1, 2].map(|part| format!("{table}.shard_{part}.weight"));
    let whole = parts.each_ref().map(|part| case.expected[part].clone()).concat();
    let rows = whole.len() / 5;
    case.expected.insert(format!("{table}.weight"), whole);
    case = case.factors(table, ["lora_embedding_A", "lora_embedding_B"], [5, rows], [1, 5], SCALE);
    let merged = case.expected.remove(&format!("{table}.weight")).unwrap();
    case.expected.extend(parts.into_iter().zip(merged.chunks(rows.div_ceil(3) * 5).map(Vec::from)));
    case.check();
    let case = case.change(|it| it.set(json!({"use_dora": true})));
    case.with(&format!("{table}.lora_magnitude_vector"), &[5]).refused("has DoRA on");
}

#[test]
fn an_embedding_takes_the_transposed_product_and_parts_from_its_tied_head() {
    let roles = ["lora_embedding_A", "lora_embedding_B"];
    Case::llama("llama", json!({})).factors(EMBEDDING, roles, [36, 37], [1, 36], SCALE).check();
}

#[test]
fn dora_gives_each_output_its_trained_length_also_in_gpt2s_transposed_weights() {
    let (module, roles) = ("transformer.h.0.mlp.c_proj", ["lora_A.weight", "lora_B.weight"]);
    let name = format!("{module}.lora_magnitude_vector");
    let case = Case::new("gpt2", json!({"use_dora": true})).factors(module, roles, [36, 50], [1, 36], SCALE);
    let mut case = case.with(&name, &[36]);
    for (output, magnitude) in case.adapter.values[&name].clone().into_iter().enumerate() {
        let length = case.weight(module)[output..].iter().step_by(36).map(|it| it * it).sum::<f32>().sqrt();
        case.weight(module)[output..].iter_mut().step_by(36).for_each(|value| *value *= magnitude / length);
    }
    case.check();
}

#[test]
fn the_bias_of_lora_b_is_scaled_and_added_to_the_bases() {
    let name = format!("{UP}.lora_B.bias");
    let on = |base| Case::llama(base, json!({"lora_bias": true})).with(&name, &[45]);
    let mut case = on("llama-biased");
    let biases = case.expected.get_mut(&format!("{UP}.bias")).unwrap().iter_mut().zip(&case.adapter.values[&name]);
    biases.for_each(|(bias, trained)| *bias += SCALE * trained);
    case.check();
    on("llama").refused("the base has no bias there");
}

#[test]
fn each_of_the_stacked_experts_takes_its_own_part_of_the_factors() {
    let (gate_up, down) = (("gate_up_proj", &["w1", "w3"][..], [90, 36]), ("down_proj", &["w2"][..], [36, 45]));
    // The wrapper of the first target lies inside that of the second.
    for targets in [&[("experts", gate_up)][..], &[("experts.base_layer", gate_up), ("experts", down)]] {
        let names = Vec::from_iter(targets.iter().map(|(_, (target, ..))| target));
        let mut case = Case::new("mixtral", json!({"r": 2, "target_parameters": names}));
        for &(wrapper, (_, projections, [outputs, inputs])) in targets {
            let [a, b] = ["A", "B"].map(|role| format!("model.layers.1.mlp.{wrapper}.lora_{role}.weight"));
            case = case.with(&a, &[3 * RANK, inputs]).with(&b, &[outputs, RANK * 3]);
            let ([a, b], rows) = ([a, b].map(|name| case.adapter.values[&name].clone()), outputs / projections.len());
            for (expert, output) in (0..3 * outputs).map(|at| (at / outputs, at % outputs)) {
                let module = format!("model.layers.1.block_sparse_moe.experts.{expert}.{}", projections[output / rows]);
                for (input, value) in case.weight(&module)[output % rows * inputs..][..inputs].iter_mut().enumerate() {
                    let term = |k| b[(output * RANK + k) * 3 + expert] * a[(expert * RANK + k) * inputs + input];
                    *value += SCALE * (0..RANK).map(term).sum::<f32>();
                }
            }
        }
        case.check();
    }
    let case = Case::new("mixtral", json!({"use_dora": true}));
    let role = |role: &str| format!("model.layers.1.mlp.experts.lora_{role}");
    let case = case.with(&role("A"), &[3, 36]).with(&role("B"), &[90, 3]).with(&role("magnitude_vector"), &[90]);
    case.refused("has DoRA on stacked experts");
}

#[test]
fn a_whole_table_reaches_those_that_are_tied_to_it_unless_peft_has_copied_it() {
    let (table, head) = ("model.embed_tokens.weight", "lm_head.weight");
    let saving = |module: &str, keeps_ties| json!({"modules_to_save": [module], "ensure_weight_tying": keeps_ties});
    Case::llama("llama", json!({})).copy(table, [40, 36], &[EMBEDDING, HEAD]).check();
    Case::llama("llama", saving("embed_tokens", false)).copy(table, [37, 36], &[EMBEDDING]).check();
    Case::llama("llama", saving("embed_tokens", true)).copy(table, [37, 36], &[EMBEDDING, HEAD]).check();
    Case::llama("llama", saving(HEAD, true)).copy(table, [37, 36], &[EMBEDDING, HEAD]).check();
    let copied = Case::llama("llama", saving(HEAD, false)).copy(head, [40, 36], &[HEAD]);
    copied.copy("lm_head.original_module.weight", [40, 36], &[EMBEDDING]).check();
    // A module that the base does not have is in PEFT's default list.
    Case::llama("llama", saving("classifier", false)).check();
    Case::llama("llama", saving(HEAD, false)).refused("was saved without `lm_head`");
    Case::llama("llama-biased", saving(HEAD, true)).refused("was saved without `lm_head`");
}

#[test]
fn added_tokens_lengthen_the_logits_bias_with_zeros() {
    let tables = ["model.encoder.embed_tokens", "model.decoder.embed_tokens", HEAD];
    let case = Case::new("marian", json!({})).lora("model.encoder.layers.0.self_attn.q_proj", [24, 24], SCALE);
    let mut case = case.copy("model.shared.weight", [40, 24], &tables);
    case.expected.get_mut("final_logits_bias").unwrap().extend([0.0; 3]);
    case.check();
    let with_base = |base| Case { base, ..case.clone() };
    with_base(case.base.clone().with("final_logits_bias", &[1, 0])).refused("`final_logits_bias` is saved empty");
    with_base(Files { integers: "final_logits_bias", ..case.base.clone() }).refused("is of the type I32");
    with_base(case.base.clone().with("model.decoder.layers.0.fc2.bias", &[1, 24])).refused("is [1, 24] where");
}

#[test]
fn trained_rows_reach_the_tables_that_peft_takes_to_be_tied() {
    let (tokens, others) = (&[30, 5, 17], &[9, 2, 11]);
    let alone =
        |base: &str, ids: Value| Case::new(base, json!({"peft_type": "TRAINABLE_TOKENS", "token_indices": ids}));
    let [encoder, decoder] = ["model.encoder.embed_tokens", "model.decoder.embed_tokens"];
    let of_t5 = ["encoder.embed_tokens", "decoder.embed_tokens", HEAD];
    for (base, ids, module, tables) in [
        ("llama", json!(tokens), EMBEDDING, &[EMBEDDING, HEAD][..]),
        ("llama", json!({"embed_tokens": tokens}), EMBEDDING, &[EMBEDDING, HEAD]),
        ("llama", json!({"lm_head": tokens}), HEAD, &[HEAD]),
        ("llama-biased", json!(tokens), EMBEDDING, &[EMBEDDING]),
        ("marian", json!(tokens), encoder, &[encoder, decoder, HEAD]),
        ("marian", json!({"lm_head": tokens}), HEAD, &[HEAD]),
        ("bart", json!(tokens), "model.shared", &[]),
        ("t5", json!(tokens), "shared", &of_t5),
        ("t5", json!({"encoder.embed_tokens": tokens}), of_t5[0], &of_t5[..1]),
    ] {
        alone(base, ids).rows(module, tokens, tables).check();
    }
    for of_head in [tokens, others] {
        let case = alone("llama", json!({"embed_tokens": tokens, "lm_head": of_head}));
        case.rows(EMBEDDING, tokens, &[EMBEDDING]).rows(HEAD, of_head, &[HEAD]).check();
    }
    let apart = alone("t5", json!({"shared": tokens, "lm_head": others}));
    apart.rows("shared", tokens, &[]).rows(HEAD, others, &[HEAD]).check();
    let own_head = Files::recorded("t5").set(json!({"tie_word_embeddings": false})).with("lm_head.weight", &[37, 20]);
    Case::on(own_head, alone("t5", json!(tokens)).adapter.config).rows("shared", tokens, &of_t5).check();
    alone("marian", json!({"encoder.embed_tokens": tokens})).rows(encoder, tokens, &[]).refused("has its own entry");
}

#[test]
fn what_only_training_or_images_use_is_left_out() {
    let case = Case::llama("llama", json!({"trainable_token_indices": []}));
    let case = case.with(&format!("{UP}.lora_velora_embed"), &[3]).with("vision_tower.fc.lora_A.weight", &[RANK, 3]);
    let case = case.change(|it| it.with_copy(&format!("{UP}.lora_A.default.weight"), &format!("{UP}.lora_A.weight")));
    case.check();
    let case = Case::new("bert-classifier", json!({"trainable_token_indices": {"word_embeddings": []}}));
    case.lora("classifier", [3, 18], SCALE).with("cls.bias", &[37]).check();
}

#[test]
fn an_adapter_that_is_at_odds_with_its_config_or_its_base_is_refused() {
    for (fields, words) in [
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"use_new_lora": true}), "use_new_lora"),
        (json!({"new_config": {"beta": 1}}), "new_config"),
        (json!({"init_lora_weights": "pissa"}), "changes the base's weights"),
        (json!({"alpha_pattern": {"(": 1}}), "must map regular expressions"),
        (json!({"r": 8}), "has the rank 4"),
        (json!({"use_dora": true}), "lora_magnitude_vector` is missing, and `use_dora` is true"),
        (json!({"trainable_token_indices": [5]}), "without its trained token rows"),
        (json!({"trainable_token_indices": {"embed_tokens": [5]}}), "without its trained token rows"),
        (json!({"peft_type": "TRAINABLE_TOKENS"}), "without its trained token rows"),
    ] {
        Case::llama("llama", fields).refused(words);
    }
    let (case, at) = (Case::llama("llama", json!({})), |role: &str| format!("{UP}.{role}"));
    let rows = format!("{EMBEDDING}.trainable_tokens_delta");
    for (name, shape, words) in [
        (at("lora_B.weight"), &[44, RANK][..], "lora_B` is [44, 4] where the base model implies [45, 4]"),
        (at("lora_B.weight"), &[0], "was saved empty"),
        (at("lora_B.bias"), &[45], "is there, and `lora_bias` is false"),
        (at("lora_E"), &[RANK], "is of a kind of adapter"),
        (at("lora_A.second.weight"), &[RANK, 36], "under another name too"),
        ("lm_head.lora_A.weight".into(), &[RANK, 36], "`lm_head.lora_B` is missing"),
        ("model.other.weight".into(), &[3], "is no weight of the base model"),
        (rows.clone(), &[1, 36], "lists no `trainable_token_indices`"),
    ] {
        case.clone().with(&name, shape).refused(words);
    }
    case.change(|it| it.without("lora_").with("model.norm.weight", &[36])).refused("has no `lora_A` or `lora_B`");
    let training =
        |token: usize| Case::llama("llama", json!({"trainable_token_indices": [token]})).with(&rows, &[1, 36]);
    training(37).refused("for the token 37");
    training(36).with(&format!("{EMBEDDING}.lora_magnitude_vector"), &[36]).refused("model.embed_tokens.lora_A");
}
