"""The config of a tiny model of each architecture, at sizes that are multiples of no vector's width."""

from typing import Any

Fields = dict[str, Any]

VOCABULARY = 37

DECODER: Fields = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=[2, 3], pad_token_id=0)
DENSE: Fields = DECODER | dict(
    hidden_size=36, intermediate_size=45, num_hidden_layers=2, num_attention_heads=6, max_position_embeddings=256
)
GROUPED: Fields = DENSE | dict(num_key_value_heads=2)
GPT: Fields = DECODER | dict(n_embd=36, n_layer=2, n_head=3, n_positions=256)

SEQ2SEQ: Fields = dict(vocab_size=VOCABULARY, eos_token_id=2, pad_token_id=0, decoder_start_token_id=0)
T5: Fields = SEQ2SEQ | dict(d_model=20, d_kv=7, d_ff=33, num_layers=3, num_decoder_layers=2, num_heads=3)
BART: Fields = SEQ2SEQ | dict(
    d_model=24,
    max_position_embeddings=256,
    encoder_layers=1,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=2,
    encoder_ffn_dim=41,
    decoder_ffn_dim=29,
)

WINDOWED: Fields = GROUPED | dict(sliding_window=24)
GEMMA: Fields = WINDOWED | dict(head_dim=10, query_pre_attn_scalar=7, final_logit_softcapping=5.0)
LATENT: Fields = (
    DENSE
    | dict(num_key_value_heads=6, kv_lora_rank=19, qk_nope_head_dim=7, qk_rope_head_dim=6, v_head_dim=9)
    | dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=11)
)
MSCALE: Fields = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=32, mscale=0.7, mscale_all_dim=1.3)
NEOX: Fields = DENSE | dict(model_type="gpt_neox", num_attention_heads=3)
# The middle prompt has 21 tokens, so its output crosses this length.
TRAINED = 30
LONGROPE: Fields = dict(rope_type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[1.5, 3.0, 7.0])


def scaled(**rope: Any) -> Fields:
    return GROUPED | dict(model_type="llama", rope_parameters=dict(rope_theta=100.0) | rope)


def wrapped(model_type: str, text: Fields, vision: Fields, **more: Any) -> Fields:
    """A multimodal model, whose image tokens lie beyond the vocabulary."""
    return dict(model_type=model_type, text_config=text, vision_config=vision) | more


VIT: Fields = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
QWEN_VIT: Fields = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, patch_size=2, out_hidden_size=36)
YARN: Fields = dict(rope_type="yarn", rope_theta=100.0, factor=8.0, original_max_position_embeddings=32)
MINISTRAL: Fields = WINDOWED | dict(
    model_type="ministral3", head_dim=10, rope_parameters=YARN | dict(llama_4_scaling_beta=0.4)
)
GEMMA4: Fields = WINDOWED | dict(
    num_hidden_layers=5,
    layer_types=["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    head_dim=10,
    global_head_dim=20,
    final_logit_softcapping=5.0,
)
GEMMA4_E: Fields = GEMMA4 | dict(
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=13,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
)
KEYS_ARE_VALUES: Fields = GEMMA4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1)
FALCON: Fields = DECODER | dict(
    model_type="falcon", hidden_size=36, num_hidden_layers=2, num_attention_heads=6, ffn_hidden_size=45
)
OPT: Fields = DECODER | dict(
    model_type="opt",
    hidden_size=36,
    num_hidden_layers=2,
    num_attention_heads=3,
    ffn_dim=45,
    max_position_embeddings=256,
)
BLOOM: Fields = DECODER | dict(model_type="bloom", hidden_size=30, n_layer=2, n_head=6)

GRANITE_MOE: Fields = GROUPED | dict(num_local_experts=5, residual_multiplier=0.4, attention_multiplier=0.3)

LINEAR, FULL, LOCAL = "linear_attention", "full_attention", "sliding_attention"
DELTA: Fields = GROUPED | dict(
    head_dim=16,
    num_hidden_layers=3,
    layer_types=[LINEAR, FULL, LINEAR],
    linear_num_key_heads=3,
    linear_num_value_heads=6,
    linear_key_head_dim=7,
    linear_value_head_dim=5,
)
QWEN_EXPERTS: Fields = dict(
    num_experts=3, num_experts_per_tok=2, moe_intermediate_size=11, shared_expert_intermediate_size=13
)
# With many heads in the indexer, no group scores zero. Transformers breaks such ties in no fixed way.
QWEN4: Fields = DELTA | dict(hc_count=3, hc_lowrank=7, indexer_n_heads=17, indexer_kv_heads=1, indexer_head_dim=18)
# The prompts have the token that ends an n-gram.
NGRAMS: Fields = QWEN_EXPERTS | dict(eos_token_id=[5, 3], ple_embed_dim=30, ngram_vocab_size_base=23)
LFM: Fields = GROUPED | dict(num_hidden_layers=3, layer_types=["conv", FULL, "conv"])
NEMOTRON: Fields = GROUPED | dict(
    model_type="nemotron_h", head_dim=10, mamba_num_heads=6, mamba_head_dim=5, ssm_state_size=9, chunk_size=16
)
GRANITE_HYBRID: Fields = GROUPED | dict(
    model_type="granitemoehybrid", shared_intermediate_size=13, mamba_n_heads=9, mamba_d_state=11, mamba_chunk_size=16
)

LONGT5: Fields = T5 | dict(model_type="longt5", local_radius=5, relative_attention_num_buckets=12)
GEMMA_SIDE: Fields = GEMMA | dict(eos_token_id=2, sliding_window=6, layer_types=[LOCAL, FULL])
DEEPER_SIDE: Fields = GEMMA_SIDE | dict(num_hidden_layers=3, layer_types=[LOCAL, FULL, LOCAL], attention_bias=True)

TINY: dict[str, Fields] = {
    "llama": GROUPED | dict(model_type="llama", tie_word_embeddings=True),
    "llama-biased": GROUPED | dict(model_type="llama", attention_bias=True, mlp_bias=True, head_dim=10),
    "llama-linear": scaled(rope_type="linear", factor=3.0),
    "llama-dynamic": scaled(rope_type="dynamic", factor=8.0) | dict(max_position_embeddings=TRAINED),
    "llama-3": scaled(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "llama-yarn": scaled(rope_type="yarn", factor=4.0, original_max_position_embeddings=64) | dict(head_dim=16),
    "llama-longrope": scaled(**LONGROPE, original_max_position_embeddings=TRAINED),
    "mistral": WINDOWED | dict(model_type="mistral", head_dim=10),
    "mistral-mixed": WINDOWED | dict(model_type="mistral", layer_types=["full_attention", "sliding_attention"]),
    "mistral-unwindowed": GROUPED | dict(model_type="mistral", sliding_window=None),
    "mixtral": GROUPED | dict(model_type="mixtral", num_local_experts=3),
    "qwen2": WINDOWED | dict(model_type="qwen2", use_sliding_window=True, max_window_layers=1),
    "qwen2-moe": WINDOWED
    | dict(model_type="qwen2_moe", num_hidden_layers=3, mlp_only_layers=[1], use_sliding_window=True)
    | dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=11, shared_expert_intermediate_size=19),
    "deepseek-v2": LATENT
    | dict(model_type="deepseek_v2", q_lora_rank=None, routed_scaling_factor=1.5)
    # Its RoPE takes pairs as complex numbers, which need even offsets.
    | dict(kv_lora_rank=18, qk_nope_head_dim=10),
    "deepseek-v3": LATENT
    | dict(model_type="deepseek_v3", q_lora_rank=13, first_k_dense_replace=1, n_group=3, topk_group=2)
    | dict(attention_bias=True, rope_parameters=MSCALE),
    "glm4-moe-lite": LATENT
    | dict(model_type="glm4_moe_lite", q_lora_rank=None, mlp_layer_types=["sparse", "dense"], rope_interleave=False),
    "glm4-moe": GROUPED
    | dict(model_type="glm4_moe", head_dim=12, attention_bias=True, use_qk_norm=True, moe_intermediate_size=11)
    | dict(n_routed_experts=12, num_experts_per_tok=3, n_group=4, topk_group=2, n_shared_experts=2)
    | dict(routed_scaling_factor=2.5),
    "minimax-m2": GROUPED
    | dict(model_type="minimax_m2", head_dim=12, rotary_dim=4, num_local_experts=19, num_experts_per_tok=3)
    | dict(intermediate_size=7),
    "gpt-oss": WINDOWED
    | dict(model_type="gpt_oss", head_dim=10, num_local_experts=5, num_experts_per_tok=2, swiglu_limit=1.5),
    "llama4": GROUPED
    | dict(model_type="llama4_text", num_hidden_layers=3, head_dim=10, intermediate_size=13, intermediate_size_mlp=45)
    | dict(num_local_experts=5, num_experts_per_tok=2, moe_layers=[0, 2], no_rope_layer_interval=2)
    | dict(attention_chunk_size=24, floor_scale=7),
    "llama4-wrapped": wrapped(
        "llama4",
        GROUPED
        | dict(head_dim=10, intermediate_size_mlp=45, num_local_experts=3, interleave_moe_layer_step=2)
        | dict(attention_chunk_size=None, attention_bias=True, rope_parameters=dict(YARN)),
        VIT | dict(vision_output_dim=8, projector_input_dim=8, projector_output_dim=8),
    ),
    "olmoe": GROUPED | dict(model_type="olmoe", num_experts=5, num_experts_per_tok=2),
    "qwen3-vl-moe": wrapped(
        "qwen3_vl_moe",
        GROUPED
        | dict(head_dim=12, rope_parameters=dict(mrope_section=[2, 2, 2]), tie_word_embeddings=False)
        | dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=11),
        QWEN_VIT | dict(num_position_embeddings=4, deepstack_visual_indexes=[0]),
    ),
    "granite-moe": GRANITE_MOE | dict(model_type="granitemoe"),
    "granite-moe-shared": GRANITE_MOE | dict(model_type="granitemoeshared", shared_intermediate_size=19),
    "qwen3": GROUPED | dict(model_type="qwen3", head_dim=10),
    "qwen3-moe": GROUPED
    | dict(model_type="qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=11, mlp_only_layers=[0]),
    "gemma2": GEMMA | dict(model_type="gemma2", attn_logit_softcapping=2.0),
    "gemma3": GEMMA | dict(model_type="gemma3_text", num_hidden_layers=3, sliding_window_pattern=3),
    "gemma": GROUPED | dict(model_type="gemma", head_dim=10),
    "ministral3": MINISTRAL,
    "granite": GROUPED
    | dict(model_type="granite", embedding_multiplier=3.0, residual_multiplier=0.3, attention_multiplier=0.2)
    | dict(logits_scaling=2.0, rms_norm_eps=0.1, mlp_bias=True, tie_word_embeddings=True),
    "smollm3": WINDOWED | dict(model_type="smollm3", no_rope_layer_interval=2, use_sliding_window=True),
    "olmo2": GROUPED | dict(model_type="olmo2", num_key_value_heads=1, attention_bias=True),
    "olmo3": WINDOWED
    | dict(model_type="olmo3", num_hidden_layers=4, num_key_value_heads=3, rope_theta=100.0, rope_scaling=dict(YARN)),
    "glm4": GROUPED | dict(model_type="glm4", head_dim=12),
    "cohere2": WINDOWED | dict(model_type="cohere2", sliding_window_pattern=2, logit_scale=0.7),
    "qwen2-5-vl": wrapped(
        "qwen2_5_vl", GROUPED | dict(rope_scaling=dict(type="mrope", mrope_section=[1, 1, 1])), QWEN_VIT
    ),
    "qwen3-vl": wrapped(
        "qwen3_vl",
        GROUPED | dict(head_dim=12, rope_parameters=dict(mrope_section=[2, 2, 2])),
        QWEN_VIT | dict(num_position_embeddings=4, deepstack_visual_indexes=[0]),
        tie_word_embeddings=True,
    ),
    "mistral3": wrapped("mistral3", MINISTRAL, VIT | dict(model_type="pixtral"), image_token_index=99),
    "idefics3": wrapped("idefics3", GROUPED | dict(model_type="llama"), VIT),
    "gemma4": wrapped("gemma4", GEMMA4_E, VIT | dict(head_dim=4, num_key_value_heads=2, position_embedding_size=4)),
    "gemma4-unshared": GEMMA4_E | dict(model_type="gemma4_text", num_kv_shared_layers=0, attention_bias=True),
    "gemma4-moe": KEYS_ARE_VALUES
    | dict(model_type="gemma4_text", hidden_size_per_layer_input=0, enable_moe_block=True)
    | dict(num_experts=5, top_k_experts=2, moe_intermediate_size=11),
    "gemma4-unified": KEYS_ARE_VALUES | dict(model_type="gemma4_unified_text", num_kv_shared_layers=3),
    "phi": GROUPED | dict(model_type="phi", num_attention_heads=3, num_key_value_heads=3, qk_layernorm=True),
    "starcoder2": WINDOWED | dict(model_type="starcoder2"),
    "gpt-bigcode": GPT | dict(model_type="gpt_bigcode"),
    "gpt-bigcode-mha": GPT | dict(model_type="gpt_bigcode", multi_query=False, scale_attn_weights=False, n_inner=50),
    "falcon": FALCON,
    "falcon-grouped": FALCON | dict(new_decoder_architecture=True, num_kv_heads=2, bias=True),
    "falcon-alibi": FALCON | dict(alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "opt": OPT | dict(enable_bias=False, layer_norm_elementwise_affine=False),
    "opt-projected": OPT | dict(word_embed_proj_dim=22, do_layer_norm_before=False),
    "bloom": BLOOM,
    "bloom-normed": BLOOM | dict(apply_residual_connection_post_layernorm=True),
    "phi3": WINDOWED | dict(model_type="phi3", head_dim=8, partial_rotary_factor=0.5),
    "phi3-longrope": GROUPED
    | dict(model_type="phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=TRAINED),
    "qwen3-5": DELTA | dict(model_type="qwen3_5_text", attention_bias=True, linear_conv_kernel_dim=5),
    "qwen3-5-moe": wrapped(
        "qwen3_5_moe", DELTA | QWEN_EXPERTS | dict(linear_num_key_heads=1), QWEN_VIT | dict(num_position_embeddings=4)
    ),
    "qwen3-next": DELTA | QWEN_EXPERTS | dict(model_type="qwen3_next", mlp_only_layers=[1], norm_topk_prob=False),
    "qwen4": QWEN4
    | dict(model_type="qwen4_text", layer_types=[FULL, LINEAR, FULL], indexer_compress_ratio=3, indexer_budget=9)
    | dict(rope_parameters=dict(rope_type="dynamic", rope_theta=100.0, factor=8.0), max_position_embeddings=TRAINED),
    "qwen4-moe": QWEN4
    | NGRAMS
    | dict(model_type="qwen4_moe_text", indexer_budget=16, output_gate_type="sigmoid", norm_topk_prob=False)
    | dict(ple_layer_ids=[1, 3], heads_per_ngram=3, split_ngram_parts=3, make_ngram_vocab_size_divisible_by=7),
    "qwen4-exp": wrapped(
        "qwen4_exp",
        QWEN4
        | NGRAMS
        | dict(hc_count=2, indexer_compress_ratio=20, indexer_budget=40, ple_layer_ids=[3], split_ngram_parts=16)
        | dict(ngram_size=4, heads_per_ngram=2, ple_conv_kernel_size=3, seed=7, partial_rotary_factor=0.5),
        QWEN_VIT | dict(num_position_embeddings=4),
    ),
    "lfm2": LFM | dict(model_type="lfm2", conv_bias=True, block_multiple_of=7, block_ffn_dim_multiplier=1.3),
    "lfm2-moe": LFM
    | dict(model_type="lfm2_moe", num_dense_layers=1, num_experts=5, moe_intermediate_size=11)
    | dict(num_experts_per_tok=2, routed_scaling_factor=1.5),
    "lfm3": LFM | dict(model_type="lfm3", head_dim=12, sliding_window=24, layer_types=[LOCAL, "conv", FULL]),
    "nemotron-h": NEMOTRON | dict(hybrid_override_pattern="M--*M", n_groups=3, use_bias=True, mlp_bias=True),
    "nemotron-h-moe": NEMOTRON
    | dict(hybrid_override_pattern="M*E", n_groups=2, use_conv_bias=False, n_routed_experts=4, moe_latent_size=14)
    | dict(moe_intermediate_size=11, moe_shared_expert_intermediate_size=13, routed_scaling_factor=2.5),
    "granite-hybrid": GRANITE_HYBRID
    | dict(layer_types=["mamba", "attention"], position_embedding_type="rope", num_local_experts=3)
    | dict(embedding_multiplier=3.0, residual_multiplier=0.3, attention_multiplier=0.2, logits_scaling=2.0),
    # With its cache, transformers needs an attention layer, and limits the time step only in a prompt.
    "granite-mamba": GRANITE_HYBRID
    | dict(num_local_experts=0, mamba_proj_bias=True, mamba_d_conv=2, use_cache=False, time_step_limit=[0.3, 1.2]),
    "gpt2": GPT | dict(model_type="gpt2", scale_attn_by_inverse_layer_idx=True, n_inner=50),
    "gptj": GPT | dict(model_type="gptj", rotary_dim=8),
    "gpt-neox": NEOX | dict(rotary_pct=0.5),
    "gpt-neox-serial": NEOX | dict(rotary_pct=1.0, use_parallel_residual=False, attention_bias=False),
    "t5": T5 | dict(model_type="t5"),
    "t5-gated": T5 | dict(model_type="t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "mt5": T5 | dict(model_type="mt5"),
    "umt5": T5 | dict(model_type="umt5"),
    "longt5-local": LONGT5 | dict(tie_word_embeddings=False),
    "longt5-global": LONGT5
    | dict(encoder_attention_type="transient-global", global_block_size=4, relative_attention_max_distance=20),
    "t5gemma": dict(
        model_type="t5gemma",
        vocab_size=VOCABULARY,
        encoder=GEMMA_SIDE | dict(hidden_size=44, num_attention_heads=4, head_dim=18, attn_logit_softcapping=None),
        decoder=DEEPER_SIDE | dict(attn_logit_softcapping=2.0),
    ),
    "t5gemma2": dict(
        model_type="t5gemma2",
        encoder=dict(
            text_config=GEMMA_SIDE | dict(num_attention_heads=4, head_dim=18),
            vision_config=VIT,
            mm_tokens_per_image=1,
            eoi_token_index=17,
        ),
        decoder=DEEPER_SIDE,
    ),
    "led": {name: value for name, value in BART.items() if name != "max_position_embeddings"}
    | dict(model_type="led", encoder_layers=2, attention_window=[4, 12])
    | dict(max_encoder_position_embeddings=300, max_decoder_position_embeddings=40),
    "bart": BART | dict(model_type="bart", scale_embedding=True, tie_word_embeddings=False),
    "mbart": BART | dict(model_type="mbart"),
    "marian": BART | dict(model_type="marian", scale_embedding=True, activation_function="swish"),
    "marian-separate": BART | dict(model_type="marian", share_encoder_decoder_embeddings=False, decoder_vocab_size=31),
    "pegasus": BART | dict(model_type="pegasus", activation_function="relu"),
    "m2m-100": BART | dict(model_type="m2m_100", pad_token_id=7),
}

STACKED = ["experts.gate_up_proj", "experts.down_proj"]

# name: (base, LoraConfig's fields, tokens added)
ADAPTERS: dict[str, tuple[str, Fields, int]] = {
    "lora-llama": (
        "llama",
        dict(target_modules="all-linear", rank_pattern={"up_proj": 5}, alpha_pattern={"v_proj": 9}),
        0,
    ),
    "lora-embeddings": ("llama", dict(target_modules=["embed_tokens", "q_proj"], use_rslora=True), 0),
    "lora-new-tokens": ("llama-biased", dict(modules_to_save=["embed_tokens", "lm_head"], bias="all"), 3),
    "lora-gpt2": ("gpt2", dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, use_dora=True), 0),
    "lora-phi3": ("phi3", dict(target_modules=["qkv_proj", "gate_up_proj"]), 0),
    "lora-t5": ("t5", dict(target_modules=["q", "v", "lm_head"], modules_to_save=["shared"]), 0),
    "lora-bart": ("bart", dict(target_modules=["q_proj"]), 3),
    "lora-t5gemma2": ("t5gemma2", dict(target_modules=["q_proj", "k_proj", "v_proj"]), 0),
    "lora-longt5": ("longt5-global", dict(target_modules=["q", "k", "v"]), 0),
    "lora-led": ("led", dict(target_modules="all-linear"), 0),
    "lora-neox": ("gpt-neox", dict(target_modules=["query_key_value"]), 3),
    "lora-token-rows": ("llama", dict(target_modules=["q_proj"], trainable_token_indices=[30, 5, 17]), 0),
    "lora-token-rows-apart": (
        "llama-biased",
        dict(target_modules=["q_proj"], trainable_token_indices={"embed_tokens": [38, 5, 17], "lm_head": [9, 39]}),
        3,
    ),
    "lora-token-rows-t5": ("t5", dict(target_modules=["q"], trainable_token_indices=[30, 0, 17]), 0),
    "lora-token-rows-untied": ("bart", dict(target_modules=["q_proj"], trainable_token_indices=[30, 0, 17]), 0),
    "lora-token-rows-marian": ("marian", dict(target_modules=["q_proj"], trainable_token_indices=[30, 5, 17]), 0),
    "lora-parameter": (
        "llama",
        dict(target_modules=["q_proj"], target_parameters=["v_proj.weight"], alpha_pattern={"v_proj.weight": 7}),
        0,
    ),
    "lora-rows-alone": ("llama-biased", dict(token_indices=[30, 5, 17]), 0),
    "lora-bias": ("llama-biased", dict(target_modules=["v_proj", "down_proj"], lora_bias=True), 0),
    "lora-gemma4": ("gemma4-unshared", dict(target_modules="all-linear"), 0),
    "lora-wrapped": ("mistral3", dict(target_modules=["q_proj", "lm_head"]), 0),
    "lora-latent": ("deepseek-v3", dict(target_modules=["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]), 0),
    "lora-delta-net": ("qwen3-5", dict(target_modules="all-linear"), 0),
    "lora-streams": ("qwen4", dict(target_modules="all-linear"), 0),
    "lora-mamba": ("nemotron-h-moe", dict(target_modules=["in_proj", "q_proj", "up_proj", "down_proj"]), 0),
    "lora-experts": ("mixtral", dict(target_modules="all-linear"), 0),
    "lora-gpt-oss": ("gpt-oss", dict(target_modules=["q_proj"], target_parameters=STACKED), 0),
    "lora-llama4": ("llama4", dict(target_modules=["up_proj"], target_parameters=STACKED), 0),
}
