//! What is wrong with a quantized checkpoint, or not implemented, is refused by name.

use safetensors::Dtype;
use serde_json::json;

use super::weights::change_zero_points;
use super::writer::{AWQ, FP8, Format, GPTQ, PACKED, Quantized};
use crate::support::{Tiny, assert_mentions, with};

const MODULE: &str = "model.layers.1.mlp.down_proj";
const NVFP4: Format = Format::ModelOptNvfp4;

#[test]
fn settings_that_are_not_implemented_or_do_not_fit_are_named() {
    for (format, fields, words) in [
        (GPTQ, json!({"quant_method": "aqlm"}), ["aqlm", "compressed-tensors"]),
        (GPTQ, json!({"checkpoint_format": "marlin"}), ["marlin", "does not implement"]),
        (GPTQ, json!({"rotation": "hadamard"}), ["rotation", "does not implement"]),
        (GPTQ, json!({"bits": 5}), ["`bits` to 5", "does not implement"]),
        (GPTQ, json!({"bits": 0}), ["`bits` to 0", "does not implement"]),
        (GPTQ, json!({"bits": 8}), [".qweight` is [5, 37]", "[9, 37]"]),
        (GPTQ, json!({"group_size": 32}), [".scales` is [3, 37]", "[2, 37]"]),
        (AWQ, json!({"version": "gemv_fast"}), ["gemv_fast", "GEMM"]),
        (PACKED, json!({"transform_config": {"config_groups": {"u": {}}}}), ["transform_config", "does not implement"]),
        (PACKED, json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), ["sparse-24-bitmask", "does not"]),
        (PACKED, json!({"format": "marlin-24"}), ["marlin-24", "does not implement"]),
        (FP8, json!({"weight_block_size": [0, 16]}), ["weight_block_size", "empty"]),
        (FP8, json!({"weight_block_size": [32, 32]}), ["weight_scale_inv` is [3, 3]", "[2, 2]"]),
        (NVFP4, json!({"quant_algo": "W4A16_AWQ"}), ["W4A16_AWQ", "does not implement"]),
    ] {
        let Quantized { tiny, .. } = Quantized::new("llama", format);
        tiny.set("config.json", json!({"quantization_config": with(&format.config(), fields)}));
        assert_mentions(&tiny.launch().refusal(), &words);
    }
}

#[test]
fn a_config_and_weights_of_which_only_one_is_quantized_are_refused() {
    let Quantized { tiny, twin, .. } = Quantized::new("llama", AWQ);
    tiny.set("config.json", json!({"quantization_config": null}));
    assert_mentions(&tiny.launch().refusal(), &[".qweight`", "no `quantization_config`"]);
    twin.set("config.json", json!({"quantization_config": AWQ.config()}));
    assert_mentions(&twin.launch().refusal(), &["awq", "no weight in that format"]);
}

#[test]
fn a_missing_tensor_is_named() {
    for (format, role) in [
        (GPTQ, "scales"),
        (GPTQ, "g_idx"),
        (AWQ, "qzeros"),
        (PACKED, "weight_scale"),
        (PACKED, "weight_zero_point"),
        (FP8, "weight_scale_inv"),
        (NVFP4, "weight_scale_2"),
        (Format::Nf4, "weight.absmax"),
        (Format::Nf4, "weight.nested_absmax"),
        (Format::BitsandbytesInt8, "SCB"),
    ] {
        let mut quantized = Quantized::new("llama", format);
        quantized.tensors.remove(&format!("{MODULE}.{role}")).unwrap();
        quantized.save();
        assert_mentions(&quantized.tiny.launch().refusal(), &[&format!("`{MODULE}.{role}` is missing")]);
    }
}

#[test]
fn a_tensor_with_a_wrong_type_or_impossible_values_is_named() {
    let state = br#"{"blocksize": 64, "shape": [45, 36], "nested_offset": 0}"#;
    for (format, role, tensor, fault) in [
        (GPTQ, "g_idx", (Dtype::I32, vec![45], 3_u32.to_le_bytes().repeat(45)), "names the group 3 of 3"),
        (FP8, "weight_scale_inv", (Dtype::F32, vec![3, 3], f32::NAN.to_le_bytes().repeat(9)), "has the scale NaN"),
        (FP8, "weight", (Dtype::BF16, vec![36, 45], vec![0; 2 * 36 * 45]), "is of the type BF16"),
        (NVFP4, "pre_quant_scale", (Dtype::F32, vec![45], vec![0; 4 * 45]), "changes its layer"),
        (
            Format::Nf4,
            "weight.quant_state.bitsandbytes__nf4",
            (Dtype::U8, vec![state.len()], state.into()),
            "describes",
        ),
    ] {
        let mut quantized = Quantized::new("llama", format);
        quantized.tensors.insert(format!("{MODULE}.{role}"), tensor);
        quantized.save();
        assert_mentions(&quantized.tiny.launch().refusal(), &[&format!("`{MODULE}.{role}` {fault}")]);
    }
}

#[test]
fn asymmetric_gptq_under_the_wrong_version_is_refused() {
    let wide = || {
        let mut tiny = Tiny::new("llama");
        tiny.tensors.insert("model.embed_tokens.weight".into(), (vec![400, 36], Vec::new()));
        tiny.set("config.json", json!({"vocab_size": 400}));
        tiny
    };
    let format = Format::Gptq { bits: 3, group: 36, act_order: false };
    let mut quantized = Quantized::of([wide(), wide()], |_| Some(format), format.config());
    quantized.tiny.launch().start();
    let second = with(&format.config(), json!({"checkpoint_format": "gptq_v2"}));
    quantized.tiny.set("config.json", json!({"quantization_config": second}));
    assert_mentions(&quantized.tiny.launch().refusal(), &["qzeros", "off by one", "\"gptq\""]);

    let format = Format::Gptq { bits: 2, group: 36, act_order: false };
    quantized = Quantized::of([wide(), wide()], |_| Some(format), format.config());
    change_zero_points(&mut quantized, |_| 0xaaaa_aaaa);
    assert_mentions(&quantized.tiny.launch().refusal(), &["qzeros", "off by one", "\"gptq_v2\""]);
}

#[test]
fn quantize_takes_only_the_names_of_the_checkpoints_own_kind() {
    for (format, taken, refused) in [
        (GPTQ, "--quantize gptq", "--quantize awq"),
        (AWQ, "--quantization awq_marlin", "--quantize int4"),
        (Format::Nf4, "--quantize bitsandbytes-nf4", "--quantize bitsandbytes-fp4"),
        (NVFP4, "--quantize modelopt_fp4", "--quantize fp8"),
    ] {
        let Quantized { tiny, .. } = Quantized::new("llama", format);
        tiny.launch().flags(taken).start();
        assert_mentions(&tiny.launch().flags(refused).refusal(), &["already quantized", "Leave out"]);
    }
}

#[test]
fn a_side_file_that_is_left_beside_floats_means_nothing() {
    let tiny = Tiny::new("llama");
    tiny.set("quantize_config.json", json!({"bits": 4}));
    tiny.assert_served_by(&tiny.launch().start());
}
