//! Each family from a GGUF file, against what transformers answers for the model that the file was converted from.

mod files;
mod refusals;

use penstock_gguf::TensorType;
use penstock_kernels::WeightPart;
use penstock_model::Model;
use penstock_model::spec::Role;
use penstock_protocol::Folders;
use serde_json::json;

pub use self::files::{TinyGguf, with_recorded, with_words};
use crate::cuda::assert_near;
use crate::parity::check;
use crate::support::{Launch, Tiny, column, list};

const FLOAT32: f64 = 2e-3;

fn generates(name: &str) {
    let floats = TinyGguf::new(name, |_| false);
    check(&floats.launch().start(), &floats.cases, FLOAT32);
    let quantized = TinyGguf::new(name, |_| true);
    check(&quantized.launch().flags("--dtype float32 --num-shard 2").start(), &quantized.cases, FLOAT32);

    // Whatever the converter has cut, fused, reordered or transposed is held in its blocks.
    let model = Model::open(&Folders::of_gguf(quantized.save()), None).unwrap();
    for slot in &model.spec.network.slots().matrices {
        let is_packed = |part| matches!(part, WeightPart::Quantized(_));
        let may_be_floats =
            !matches!(slot.role, Role::Projection | Role::DownProjection | Role::TokenEmbedding | Role::LmHead)
                || !slot.inputs().is_multiple_of(32);
        // The first files of DeepSeek have blocks across the direction in which keys are multiplied.
        let is_across = name == "deepseek-v2-older" && slot.parts[0].name.contains("kv_b_proj");
        assert!(may_be_floats || is_across || model.read_matrix(slot).unwrap().into_iter().all(is_packed), "{slot:?}");
    }
}

macro_rules! generators {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            generates(&stringify!($name).replace('_', "-"));
        }
    )*};
}

generators! {
    bloom cohere2 deepseek_v2_older deepseek_v2 deepseek_v3 falcon_grouped falcon gemma gemma2 gemma3 gemma4_moe
    gemma4 glm4_moe_lite glm4_moe glm4 gpt_bigcode gpt_neox gpt_oss gpt2 granite_hybrid granite_mamba
    granite_moe_shared granite_moe granite lfm2_moe lfm2 lfm3 llama_3 llama_fused llama llama4 minimax_m2 ministral3
    mixtral_older mixtral nemotron_h_moe nemotron_h olmo2 olmo3 olmoe phi_fused phi phi3_longrope phi3 qwen2_5_vl
    qwen2_moe qwen2 qwen3_5_moe qwen3_5_older qwen3_5 qwen3_moe qwen3_next_older qwen3_next qwen3_vl qwen3 qwen4_exp
    smollm3 starcoder2 t5_gated t5 umt5
}

#[test]
fn the_pieces_of_one_tensor_may_differ_in_type() {
    let pieces = ["ffn_gate", "attn_k.", "attn_k_b", "attn_gate"];
    for name in ["gpt-oss", "granite-hybrid", "deepseek-v3", "qwen3-next"] {
        let tiny = TinyGguf::new(name, |tensor| pieces.iter().any(|piece| tensor.contains(piece)));
        check(&tiny.launch().flags("--dtype float32").start(), &tiny.cases, FLOAT32);
    }
}

#[test]
fn a_file_with_a_pooling_embeds() {
    for name in ["bert", "xlm-roberta", "t5-encoder", "qwen3-embedder"] {
        let tiny = TinyGguf::new(name, |_| true);
        let (server, case) = (tiny.launch().flags("--dtype float32").start(), &tiny.cases[0]);
        let embed = |body| server.json("/v1/embeddings", &body)["data"][0]["embedding"].clone();
        assert_near(&embed(json!({"input": case["inputs"], "normalize": false})), &case["embedding"], FLOAT32);
        let normalized = embed(json!({"input": case["inputs"]}));
        let length: f64 = list(&normalized).iter().map(|value| value.as_f64().unwrap().powi(2)).sum();
        // The converter writes no pooling for T5, so that has the mean of any bare encoder, and a warning.
        let has_pooling = name != "t5-encoder";
        assert_eq!((length - 1.0).abs() < 1e-4, has_pooling, "{name}");
        assert_eq!(server.start_log.contains("the mean of its tokens"), !has_pooling, "{name}");
    }
}

#[test]
fn a_file_with_a_classifier_has_its_labels() {
    for name in ["roberta-classifier", "distilbert-classifier"] {
        let tiny = TinyGguf::new(name, |_| true);
        let (server, case) = (tiny.launch().flags("--dtype float32").start(), &tiny.cases[0]);
        let reply =
            server.json("/predict", &json!({"inputs": case["inputs"], "raw_scores": true, "parameters": {"top_k": 3}}));
        let labels = column(list(&reply), "/label");
        let score = |label| reply[labels.iter().position(|it| it == label).unwrap()]["score"].clone();
        assert_near(&["no", "maybe", "yes"].map(score).into(), &case["logits"], FLOAT32);
    }
}

/// The converter keeps two rows of a reranker's head. Here they pick the first two values of the last token.
#[test]
fn a_decoder_with_a_head_for_ranking_classifies() {
    let (mut tiny, rows) = (TinyGguf::new("qwen3-embedder", |_| false), (0..128).map(|at| f32::from(at % 65 == 0)));
    tiny.writer.set("qwen3.pooling_type", 4).floats("cls.output.weight", &[2, 64], &Vec::from_iter(rows));
    let body = json!({"inputs": tiny.cases[0]["inputs"], "raw_scores": true, "parameters": {"top_k": 2}});
    let mut expected = list(&tiny.cases[0]["embedding"])[..2].to_vec();
    expected.sort_by(|first, second| second.as_f64().partial_cmp(&first.as_f64()).unwrap());
    assert_near(
        &column(list(&tiny.launch().start().json("/predict", &body)), "/score").into(),
        &expected.into(),
        FLOAT32,
    );
}

/// BLOOM has no grouped heads, so its tensors are not reordered by a key that says otherwise.
#[test]
fn a_key_that_the_family_does_not_read_changes_nothing() {
    let mut tiny = TinyGguf::new("bloom", |_| false);
    tiny.writer.set("bloom.attention.head_count_kv", 1000);
    check(&tiny.launch().start(), &tiny.cases, FLOAT32);
}

/// `llama-quantize` drops leading dimensions of size one. Layers for drafts and scales for activations are not read.
#[test]
fn a_file_may_have_squeezed_shapes_and_spare_tensors() {
    let mut tiny = TinyGguf::new("qwen3-5-moe", |_| true);
    tiny.writer.tensors.values_mut().for_each(|(shape, ..)| shape.retain(|&size| size != 1));
    tiny.writer.floats("blk.2.nextn.enorm.weight", &[1], &[1.0]).floats("blk.0.ssm_out.input_scale", &[1], &[2.0]);
    check(&tiny.launch().flags("--dtype float32").start(), &tiny.cases, FLOAT32);
}

#[test]
fn a_layer_beyond_the_block_count_is_refused() {
    let mut tiny = TinyGguf::new("mixtral", |_| false);
    tiny.writer.set("llama.block_count", 1);
    let error = Model::open(&Folders::of_gguf(tiny.save()), None).err().unwrap().to_string();
    assert!(error.contains("has `blk.1."), "{error}");
}

#[test]
fn nvfp4_takes_a_scale_for_each_expert_from_a_tensor_beside_it() {
    let mut tiny = TinyGguf::new("mixtral", |_| false);
    // Each block has four scales of 1, and codes whose level is 3.
    let blocks = [&[0x38; 4][..], &[0x55; 32]].concat().repeat(4 * 32);
    tiny.writer.tensor("blk.0.ffn_up_exps.weight", &[4, 32, 64], TensorType::NVFP4, blocks);
    tiny.writer.floats("blk.0.ffn_up_exps.scale", &[4], &[1.0, 2.0, 0.5, 4.0]);
    let model = Model::open(&Folders::of_gguf(tiny.save()), None).unwrap();
    let slots = model.spec.network.slots();
    let third = slots.matrices.iter().find(|slot| slot.parts[0].name.contains("0.block_sparse_moe.experts.2.w1"));
    assert_eq!(model.read_floats(third.unwrap()).unwrap()[1], [1.5; 32 * 64]);
}

/// The adapter was trained on transformers' order of the rows in each head, and the file has another.
#[test]
fn an_adapter_applies_to_a_gguf_base() {
    let ((adapter, base), mut writer) = (Tiny::adapter("lora-llama"), with_words());
    let sizes = [("block_count", 2), ("context_length", 256), ("embedding_length", 36), ("attention.head_count", 6)];
    sizes.into_iter().for_each(|(key, size)| _ = writer.set(&format!("llama.{key}"), size));
    writer.set("general.architecture", "llama").set("llama.attention.head_count_kv", 2);
    writer.set("llama.attention.layer_norm_rms_epsilon", 1e-6).set("tokenizer.ggml.eot_token_id", 3);
    let names = "model.layers blk,model.embed_tokens token_embd,model.norm output_norm,input_layernorm attn_norm,\
                 post_attention_layernorm ffn_norm,self_attn.o_ attn_output_,self_attn. attn_,mlp. ffn_,_proj ";
    for (name, (shape, values)) in &base.tensors {
        let pairs = names.split(',').filter_map(|pair| pair.split_once(' '));
        let name = pairs.fold(name.clone(), |name, (old, new)| name.replace(old, new));
        let is_rotated = name.contains("attn_q") || name.contains("attn_k");
        let order = if is_rotated { &[0, 3, 1, 4, 2, 5][..] } else { &[0] };
        let heads = values.chunks(order.len() * 36);
        let rows = heads.flat_map(|head| order.iter().flat_map(|row| &head[row * 36..][..36]));
        writer.floats(&name, shape, &Vec::from_iter(rows.copied()));
    }
    let base = TinyGguf::of(writer, Vec::new());
    adapter.assert_served_by(&Launch::new(adapter.folder()).env("BASE_MODEL_ID", base.save()).start());
}
