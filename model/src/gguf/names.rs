//! llama.cpp's name for each of transformers' modules.

/// Each of llama.cpp's names, and how the names end that transformers has for it. The first match counts.
type Table = &'static [(&'static str, &'static [&'static str])];

const OUTSIDE_LAYERS: Table = &[
    ("token_embd", &["embed_tokens", "embed_in", "embeddings", "word_embeddings", "wte"]),
    ("token_embd_norm", &["embeddings.LayerNorm", "word_embeddings_layernorm"]),
    ("position_embd", &["position_embeddings", "wpe"]),
    ("token_types", &["token_type_embeddings"]),
    ("per_layer_token_embd", &["embed_tokens_per_layer"]),
    ("per_layer_model_proj", &["per_layer_model_projection"]),
    ("per_layer_proj_norm", &["per_layer_projection_norm"]),
    ("enc.output_norm", &["encoder.final_layer_norm"]),
    ("dec.output_norm", &["decoder.final_layer_norm"]),
    ("output_norm", &["norm", "norm_f", "ln_f", "final_layernorm", "final_layer_norm", "embedding_norm"]),
    ("output_hc_norm", &["hc_norm"]),
    ("output_hc_down", &["input_mix_weight_down"]),
    ("output_hc_up", &["input_mix_weight_up"]),
    ("output", &["lm_head", "embed_out"]),
    ("cls", &["pooler.dense", "pre_classifier"]),
    ("cls.output", &["classifier", "score"]),
];

#[rustfmt::skip]
const IN_LAYERS: Table = &[
    // Qwen4.
    ("indexer.q_norm", &["indexer.q_layernorm"]),
    ("indexer.k_norm", &["indexer.k_layernorm"]),
    ("indexer.qk_proj", &["index_qk_proj"]),
    ("hc_attn_norm", &["attn_hyper_connection.hc_norm"]),
    ("hc_attn_down", &["attn_hyper_connection.input_mix_weight_down"]),
    ("hc_attn_up", &["attn_hyper_connection.input_mix_weight_up"]),
    ("hc_attn_inject", &["attn_hyper_connection.block_inject_weight"]),
    ("hc_ffn_norm", &["hc_norm"]),
    ("hc_ffn_down", &["input_mix_weight_down"]),
    ("hc_ffn_up", &["input_mix_weight_up"]),
    ("hc_ffn_inject", &["block_inject_weight"]),
    ("ple_table", &["ngram_embedding.shard_0"]),
    ("ple_key", &["ple.key_proj"]),
    ("ple_value", &["ple.value_proj"]),
    ("ple_conv1d", &["ple.conv1d"]),
    ("ple_norm_key", &["ple.norm_key"]),
    ("ple_norm_query", &["ple.norm_query"]),
    ("ple_norm_conv", &["ple.norm_conv"]),
    // Attention.
    ("attn_q", &["q_proj", "query", "q_lin", "SelfAttention.q"]),
    ("attn_k", &["k_proj", "key", "k_lin", "SelfAttention.k"]),
    ("attn_v", &["v_proj", "value", "v_lin", "SelfAttention.v"]),
    ("attn_qkv", &["qkv_proj", "query_key_value", "c_attn", "in_proj_qkv"]),
    ("attn_gate", &["g_proj", "in_proj_z"]),
    ("attn_output", &[
        "o_proj", "self_attn.out_proj", "attn.c_proj", "self_attn.dense", "attention.dense", "self_attention.dense",
        "attention.output.dense", "out_lin",
    ]),
    ("attn_o", &["SelfAttention.o"]),
    ("attn_q_norm", &["q_norm", "q_layernorm"]),
    ("attn_k_norm", &["k_norm", "k_layernorm"]),
    ("attn_sinks.weight", &["sinks"]),
    ("attn_rel_b", &["relative_attention_bias"]),
    ("attn_q_a", &["q_a_proj"]),
    ("attn_q_a_norm", &["q_a_layernorm"]),
    ("attn_q_b", &["q_b_proj"]),
    ("attn_kv_a_mqa", &["kv_a_proj_with_mqa"]),
    ("attn_kv_a_norm", &["kv_a_layernorm"]),
    ("attn_kv_b", &["kv_b_proj"]),
    ("cross_attn_q", &["EncDecAttention.q"]),
    ("cross_attn_k", &["EncDecAttention.k"]),
    ("cross_attn_v", &["EncDecAttention.v"]),
    ("cross_attn_o", &["EncDecAttention.o"]),
    // Recurrent layers.
    ("shortconv.in_proj", &["conv.in_proj"]),
    ("shortconv.conv", &["conv.conv"]),
    ("shortconv.out_proj", &["conv.out_proj"]),
    ("ssm_in", &["in_proj", "in_proj_qkvz"]),
    ("ssm_ba", &["in_proj_ba"]),
    ("ssm_alpha", &["in_proj_a"]),
    ("ssm_beta", &["in_proj_b"]),
    ("ssm_conv1d", &["conv1d"]),
    ("ssm_a", &["A_log"]),
    ("ssm_d", &["D"]),
    ("ssm_dt.bias", &["dt_bias"]),
    ("ssm_norm", &["linear_attn.norm", "mamba.norm", "mixer.norm"]),
    ("ssm_out", &["out_proj"]),
    // Experts.
    ("ffn_gate_inp", &["gate", "router", "router.layer", "router.proj"]),
    ("ffn_gate_inp.scale", &["router.scale"]),
    ("exp_probs_b.bias", &["e_score_correction_bias", "expert_bias"]),
    ("ffn_gate_exps", &["experts.gate_proj", "experts.w1"]),
    ("ffn_up_exps", &["experts.up_proj", "experts.w3"]),
    ("ffn_gate_up_exps", &["experts.gate_up_proj", "block_sparse_moe.input_linear"]),
    ("ffn_down_exps", &["experts.down_proj", "experts.w2", "block_sparse_moe.output_linear"]),
    ("ffn_down_exps.scale", &["per_expert_scale"]),
    ("ffn_gate_inp_shexp", &["shared_expert_gate"]),
    ("ffn_gate_shexp", &["shared_expert.gate_proj", "shared_experts.gate_proj"]),
    ("ffn_up_shexp", &["shared_expert.up_proj", "shared_experts.up_proj"]),
    ("ffn_gate_up_shexp", &["shared_mlp.input_linear"]),
    ("ffn_down_shexp", &["shared_expert.down_proj", "shared_experts.down_proj", "shared_mlp.output_linear"]),
    ("ffn_latent_down", &["fc1_latent_proj"]),
    ("ffn_latent_up", &["fc2_latent_proj"]),
    // Dense feed-forwards.
    ("ffn_gate", &["gate_proj", "w1", "wi_0"]),
    ("ffn_up", &[
        "up_proj", "gate_up_proj", "w3", "c_fc", "fc1", "dense_h_to_4h", "intermediate.dense", "lin1", "wi", "wi_1",
    ]),
    ("ffn_down", &["down_proj", "w2", "c_proj", "fc2", "dense_4h_to_h", "output.dense", "lin2", "wo"]),
    // Gemma 4's embeddings by layer.
    ("inp_gate", &["per_layer_input_gate"]),
    ("proj", &["per_layer_projection"]),
    ("post_norm", &["post_per_layer_input_norm"]),
    ("layer_output_scale.weight", &["layer_scalar"]),
    // Norms. In Falcon, `attn_norm` is the feed-forward's if there are two.
    ("attn_norm", &["input_layernorm", "ln_1", "ln_mlp", "operator_norm", "norm", "0.layer_norm"]),
    ("attn_norm_2", &["ln_attn"]),
    ("ffn_norm", &[
        "post_attention_layernorm", "pre_feedforward_layernorm", "ln_2", "ffn_norm", "1.layer_norm", "2.layer_norm",
    ]),
    ("post_attention_norm", &["post_self_attn_layernorm", "post_operator_norm"]),
    ("post_ffw_norm", &["post_feedforward_layernorm", "post_mlp_layernorm", "post_ffn_norm"]),
    ("post_ffw_norm_1", &["post_feedforward_layernorm_1"]),
    ("post_ffw_norm_2", &["post_feedforward_layernorm_2"]),
    ("pre_ffw_norm_2", &["pre_feedforward_layernorm_2"]),
    ("attn_output_norm", &["attention.output.LayerNorm", "sa_layer_norm"]),
    ("layer_output_norm", &["output.LayerNorm", "output_layer_norm"]),
];

/// The architectures in which `post_attention_layernorm` keeps its name, whichever sublayer it belongs to.
const KEEP_POST_ATTENTION: &[&str] =
    &["gemma2", "gemma3", "gemma4", "glm4moe", "gpt-oss", "olmo2", "qwen35", "qwen35moe", "qwen3next"];

/// A tensor's name in three pieces, such as `blk.3.`, `attn_q` and `.weight`. A few are of tensors that the converter
/// has cut up, and that no file has.
#[derive(Clone)]
pub(super) struct Name {
    pub(super) layer: String,
    pub(super) module: &'static str,
    pub(super) suffix: &'static str,
    /// Which of the stacked matrices is meant, if transformers saves each expert apart.
    pub(super) expert: Option<usize>,
}

impl Name {
    /// For the tensor that transformers calls `name`.
    pub(super) fn of(architecture: &str, name: &str) -> Option<Self> {
        let mut path = Vec::from_iter(name.split('.'));
        let suffix = match path.pop_if(|last| matches!(*last, "weight" | "bias")) {
            Some("weight") => ".weight",
            Some(_) => ".bias",
            // Stacked experts are parameters, and not modules.
            None if name.ends_with("_proj") => ".weight",
            None if name.ends_with("_proj_bias") => ".bias",
            None => "",
        };
        let after_experts = path.iter().position(|&it| it == "experts").map(|at| at + 1);
        let expert = after_experts.and_then(|at| Some((at, path.get(at)?.parse().ok()?)));
        let expert = expert.inspect(|&(at, _)| _ = path.remove(at)).map(|(_, expert)| expert);
        let index = path.iter().find_map(|piece| piece.parse::<usize>().ok());
        let side = if path.contains(&"block") { &name[..3] } else { "" };
        let path = format!(".{}", path.join(".").replace("_proj_bias", "_proj"));
        let ends = |ending: &&str| path.strip_suffix(ending).is_some_and(|rest| rest.ends_with('.'));
        let module = match index {
            _ if ends(&"post_attention_layernorm") && KEEP_POST_ATTENTION.contains(&architecture) => {
                "post_attention_norm"
            }
            _ if side == "dec" && ends(&"1.layer_norm") => "cross_attn_norm",
            _ if architecture.starts_with("lfm2") && ends(&"embedding_norm") => "token_embd_norm",
            Some(_) => IN_LAYERS.iter().find(|(_, endings)| endings.iter().any(ends))?.0,
            None => OUTSIDE_LAYERS.iter().find(|(_, endings)| endings.iter().any(ends))?.0,
        };
        let layer = match (index, side) {
            (None, _) => String::new(),
            (Some(index), "") => format!("blk.{index}."),
            (Some(index), side) => format!("{side}.blk.{index}."),
        };
        Some(Self { layer, module, suffix, expert })
    }

    /// Another module of the same layer.
    pub(super) fn with(&self, module: &'static str) -> Self {
        Self { module, ..self.clone() }
    }

    pub(super) fn whole(&self) -> String {
        format!("{}{}{}", self.layer, self.module, self.suffix)
    }
}
