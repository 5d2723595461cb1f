//! Every view and cut of a quantized weight gives the values that it gives of the dequantized one.

use penstock_kernels::WeightPart;
use penstock_model::spec::Role;
use serde_json::{Map, json};

use super::open;
use super::writer::{AWQ, FP8, Format, GPTQ, PACKED, Quantized, save, transposed};
use crate::support::{Tiny, with};

/// Returns the names of the projections that are held as floats.
#[track_caller]
pub(super) fn assert_same_weights(Quantized { tiny, twin, .. }: &Quantized, case: &str) -> Vec<String> {
    let mut floats = Vec::new();
    for (rank, ranks) in [(0, 1), (1, 2)] {
        let [ours, theirs] = [tiny, twin].map(|it| open(it.folder()).for_shard(rank, ranks));
        assert_eq!(ours.unused_tensors(), theirs.unused_tensors(), "{case}");
        let [our_slots, their_slots] = [&ours, &theirs].map(|model| model.spec.network.slots());
        for (slot, other) in our_slots.matrices.iter().zip(&their_slots.matrices) {
            let name = &slot.parts[0].name;
            let is_same = ours.read_floats(slot).unwrap().concat() == theirs.read_floats(other).unwrap().concat();
            assert!(is_same, "{case} has other values of {name} on shard {rank} of {ranks}");
            assert_eq!(ours.shared_as(slot), theirs.shared_as(other), "{case}: {name}");
            let has_floats = ours.read_matrix(slot).unwrap().iter().any(|part| matches!(part, WeightPart::Floats(_)));
            let is_large =
                matches!(slot.role, Role::Projection | Role::DownProjection | Role::LmHead | Role::TokenEmbedding);
            floats.extend((has_floats && is_large).then(|| name.clone()));
        }
        for (slot, other) in our_slots.vectors.iter().zip(&their_slots.vectors) {
            assert_eq!(ours.read_vector(slot).unwrap(), theirs.read_vector(other).unwrap(), "{case}");
        }
    }
    floats
}

#[test]
fn every_format_stays_packed_at_odd_widths_whole_and_on_shards() {
    let gptq = [2, 3, 8].map(|bits| Format::Gptq { bits, group: 7, act_order: bits == 3 });
    let others = [
        Format::Gptq { bits: 4, group: 128, act_order: false },
        Format::Awq { bits: 8, group: 20 },
        Format::Packed { bits: 8, group: 16, act_order: true },
        Format::Fp8 { block: [5, 20] },
    ];
    let usual = [GPTQ, AWQ, PACKED, FP8, Format::ModelOptNvfp4, Format::Nf4, Format::BitsandbytesInt8];
    for format in gptq.into_iter().chain(others).chain(usual) {
        for name in ["llama", "gpt2", "t5-gated"] {
            let floats = assert_same_weights(&Quantized::new(name, format), &format!("{name} in {format:?}"));
            assert_eq!(floats, [""; 0], "{name} in {format:?}");
        }
    }
}

#[test]
fn every_kind_of_view_applies_to_codes() {
    let names = "gpt-neox falcon-grouped bloom phi3 bart qwen3-moe qwen2-moe mixtral gpt-oss llama4 qwen3-vl-moe \
                 gemma4-moe qwen3-next qwen3-5-moe nemotron-h-moe lfm2 qwen4-exp deepseek-v3";
    for name in names.split(' ') {
        for format in [FP8, GPTQ, Format::ModelOptNvfp4] {
            let quantized = Quantized::new(name, format);
            let mut floats = assert_same_weights(&quantized, &format!("{name} in {format:?}"));
            // Latent attention multiplies by the transpose of each head's keys.
            floats.retain(|name| !name.contains("kv_b_proj"));
            floats.retain(|name| !matches!(format, Format::Gptq { .. }) || !name.ends_with("_proj"));
            assert_eq!(floats, [""; 0], "{name} in {format:?}");
        }
    }
}

/// gpt-oss with widths that are whole blocks, and its experts as it is published.
pub(super) fn gpt_oss() -> Quantized {
    let widened = || {
        let mut tiny = Tiny::new("gpt-oss");
        for (name, (shape, values)) in &mut tiny.tensors {
            let heads = ["q_proj", "o_proj.weight"].iter().position(|projection| name.contains(projection));
            for (dimension, size) in shape.iter_mut().enumerate() {
                *size = match *size {
                    36 if heads != Some(dimension) => 64,
                    45 => 96,
                    90 => 192,
                    other => other,
                };
            }
            *values = values.iter().copied().cycle().take(shape.iter().product()).collect();
        }
        tiny.set("config.json", json!({"hidden_size": 64, "intermediate_size": 96}));
        tiny
    };
    Quantized::of([widened(), widened()], |_| Some(Format::Mxfp4), Format::Mxfp4.config())
}

#[test]
fn the_interleaved_experts_of_gpt_oss_stay_in_mxfp4() {
    assert!(!assert_same_weights(&gpt_oss(), "gpt-oss").iter().any(|name| name.contains("experts")));
}

#[test]
fn experts_that_a_family_stacks_may_be_saved_apart() {
    for (name, is_transposed) in [("qwen3-vl-moe", false), ("gemma4-moe", false), ("llama4", true)] {
        let apart = || {
            let mut tiny = Tiny::new(name);
            for (name, (shape, values)) in tiny.tensors.clone().into_iter().filter(|it| it.0.ends_with("_proj")) {
                tiny.tensors.remove(&name);
                let (module, stacked) = name.rsplit_once('.').unwrap();
                let own: &[&str] = if stacked == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
                let (columns, values) = match is_transposed {
                    true => (shape[1], transposed(&values, [shape[1], shape[2]])),
                    false => (shape[2], values),
                };
                for (at, matrix) in values.chunks(shape[1] * shape[2] / own.len()).enumerate() {
                    let name = format!("{module}.{}.{}.weight", at / own.len(), own[at % own.len()]);
                    tiny.tensors.insert(name, (vec![matrix.len() / columns, columns], matrix.into()));
                }
            }
            tiny.save("model.safetensors", &tiny.tensors);
            tiny
        };
        let floats = apart();
        floats.assert_served_by(&floats.launch().start());
        let quantized = Quantized::of([floats, apart()], |_| Some(AWQ), AWQ.config());
        assert_eq!(assert_same_weights(&quantized, name), [""; 0]);
    }
}

#[test]
fn mixtrals_experts_may_have_llamas_names() {
    for module in [".block_sparse_moe.", ".mlp."] {
        let mut tiny = Tiny::new("mixtral");
        let renames =
            [(".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."), (".block_sparse_moe.", module)];
        let rename = |name| renames.iter().fold(name, |name: String, (from, to)| name.replace(from, to));
        tiny.tensors = tiny.tensors.clone().into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
        assert!(tiny.tensors.keys().any(|name| name.ends_with("experts.0.gate_proj.weight")));
        tiny.save("model.safetensors", &tiny.tensors);
        tiny.assert_served_by(&tiny.launch().start());
    }
}

#[test]
fn the_experts_of_gpt_oss_may_be_saved_apart_with_their_biases() {
    let mut tiny = Tiny::new("gpt-oss");
    for (name, (shape, values)) in tiny.tensors.clone().into_iter().filter(|it| it.0.contains(".experts.")) {
        tiny.tensors.remove(&name);
        let (module, stacked) = name.rsplit_once('.').unwrap();
        let own: &[&str] = if stacked.starts_with("down") { &["down_proj"] } else { &["gate_proj", "up_proj"] };
        let (kind, inputs, values) = match shape[..] {
            [_, inputs, outputs] => ("weight", Some(inputs), transposed(&values, [inputs, outputs])),
            _ => ("bias", None, values),
        };
        for (expert, values) in values.chunks(values.len() / shape[0]).enumerate() {
            for (first, projection) in own.iter().enumerate() {
                let rows = Vec::from_iter(values.chunks(inputs.unwrap_or(1)).skip(first).step_by(own.len()));
                let shape = [rows.len()].into_iter().chain(inputs).collect();
                tiny.tensors.insert(format!("{module}.{expert}.{projection}.{kind}"), (shape, rows.concat()));
            }
        }
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.assert_served_by(&tiny.launch().start());
    tiny.assert_served_by(&tiny.launch().flags("--num-shard 2").start());
}

#[test]
fn layers_may_differ_in_width_and_group_or_stay_floats() {
    let format_of = |name: &str| match name {
        _ if name.contains("k_proj") || name.contains("embed") => None,
        _ if name.contains("up_proj") => Some(Format::Gptq { bits: 8, group: 32, act_order: true }),
        _ => Some(GPTQ),
    };
    let dynamic = json!({"-:.*k_proj": {}, "+:.*up_proj": {"bits": 8, "group_size": 32}});
    let config = with(&GPTQ.config(), json!({"dynamic": dynamic}));
    assert_same_weights(&Quantized::of([Tiny::new("llama"), Tiny::new("llama")], format_of, config), "mixed");
}

#[test]
fn the_settings_may_be_in_a_side_file_or_the_text_config_and_the_tensors_in_several_files() {
    for (format, file, settings) in [
        (GPTQ, "quantize_config.json", json!({"bits": 4, "group_size": 16, "desc_act": true, "sym": false})),
        (AWQ, "quant_config.json", json!({"w_bit": 4, "q_group_size": 32, "zero_point": true, "version": "GEMM"})),
        (Format::ModelOptNvfp4, "hf_quant_config.json", json!({"quantization": {"quant_algo": "NVFP4"}})),
    ] {
        let quantized = Quantized::new("llama", format);
        let Quantized { tiny, tensors, .. } = &quantized;
        tiny.set("config.json", json!({"quantization_config": null}));
        tiny.set(file, settings);
        let file_of = |name: &str| format!("part-{}.safetensors", name.len() % 2);
        for file in ["part-0.safetensors", "part-1.safetensors"] {
            save(tiny, file, &tensors.clone().into_iter().filter(|(name, _)| file_of(name) == file).collect());
        }
        let map: Map<_, _> = tensors.keys().map(|name| (name.clone(), file_of(name).into())).collect();
        tiny.set("model.safetensors.index.json", json!({"weight_map": map}));
        tiny.remove("model.safetensors");
        assert_same_weights(&quantized, file);
    }
    let quantized = Quantized::new("mistral3", FP8);
    let text = with(&quantized.tiny.recording["config"]["text_config"], json!({"quantization_config": FP8.config()}));
    quantized.tiny.set("config.json", json!({"quantization_config": null, "text_config": text}));
    assert_same_weights(&quantized, "text_config");
}

/// Rewrites each word of GPTQ's zero points.
pub(super) fn change_zero_points(quantized: &mut Quantized, change: impl Fn(u32) -> u32) {
    for (_, (.., bytes)) in quantized.tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros")) {
        bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = change(u32::from_le_bytes(*word)).to_le_bytes());
    }
    quantized.save();
}

#[test]
fn gptq_zero_points_are_read_in_each_version_and_symmetric_ones_under_any_label() {
    let weights = |word: u32, fields| {
        let mut quantized = Quantized::new("llama", GPTQ);
        change_zero_points(&mut quantized, |_| word);
        quantized.tiny.set("config.json", json!({"quantization_config": with(&GPTQ.config(), fields)}));
        let model = open(quantized.tiny.folder());
        model.read_floats(model.head().unwrap()).unwrap()
    };
    let second = json!({"checkpoint_format": "gptq_v2"});
    let (with_zeros, symmetric) = (weights(0x9807_3f05, second.clone()), weights(0x8888_8888, second.clone()));
    assert_ne!(with_zeros, symmetric);
    assert_eq!(weights(0x87f6_2ef4, json!({})), with_zeros);
    assert_eq!(weights(0x9807_3f05 - 0x1111_1111, json!({"meta": {"quantizer": ["gptqmodel:4.2.0"]}})), with_zeros);
    assert_eq!(weights(0x9807_3f05, json!({"quant_method": "auto-round", "packing_format": "auto_round"})), with_zeros);
    assert_eq!(weights(0x8888_8888, json!({"sym": true})), symmetric);
    assert_eq!(weights(0x7777_7777, with(&second, json!({"sym": true}))), symmetric);
}
