"""The tiny models that `record_gguf.py` converts. Their widths are whole blocks of Q8_0.

A field that the converter does not write has the value of the family's published models. Three entries are not fields:
`converter` has its options, `kind` is transformers' class, and `pooling` is that of sentence-transformers.
"""

from tiny_models import FULL, LINEAR, LOCAL, Fields, wrapped

VOCABULARY = 37

TOKENS: Fields = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=0)
DENSE: Fields = TOKENS | dict(
    hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=256
)
GROUPED: Fields = DENSE | dict(num_key_value_heads=2)
WIDE: Fields = GROUPED | dict(head_dim=24)
GPT: Fields = TOKENS | dict(n_embd=64, n_layer=2, n_head=4, n_positions=64, n_ctx=64)
T5: Fields = TOKENS | dict(d_model=64, d_kv=8, d_ff=96, num_layers=2, num_decoder_layers=1, num_heads=4)
T5 |= dict(decoder_start_token_id=0)
GATED: Fields = T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
EXPERTS: Fields = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SHARED: Fields = EXPERTS | dict(shared_expert_intermediate_size=64)
LOCAL_EXPERTS: Fields = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=32)
ROUTED: Fields = dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, routed_scaling_factor=1.5)
LATENT: Fields = DENSE | ROUTED | dict(num_key_value_heads=4, first_k_dense_replace=1)
LATENT |= dict(kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=8, v_head_dim=16)
# The converter insists on a layer for multi-token prediction, though transformers saves none.
DELTA: Fields = WIDE | dict(layer_types=[LINEAR, FULL], mtp_num_hidden_layers=1, linear_key_head_dim=8)
DELTA |= dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_value_head_dim=16)
GEMMA: Fields = WIDE | dict(sliding_window=24, query_pre_attn_scalar=24, final_logit_softcapping=5.0)
GEMMA4: Fields = GEMMA | dict(model_type="gemma4_text", num_hidden_layers=4, layer_types=[LOCAL, FULL] * 2)
GEMMA4 |= dict(global_head_dim=32)
GRANITE: Fields = GROUPED | dict(embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.2)
GRANITE |= dict(logits_scaling=2.0)
HYBRID: Fields = GRANITE | dict(model_type="granitemoehybrid", layer_types=["mamba", "attention"], mamba_n_heads=8)
HYBRID |= dict(shared_intermediate_size=64, mamba_d_state=8, mamba_chunk_size=16, position_embedding_type="nope")
NEMOTRON: Fields = WIDE | dict(model_type="nemotron_h", num_hidden_layers=3, mamba_num_heads=4, mamba_head_dim=16)
NEMOTRON |= dict(ssm_state_size=8, n_groups=2, chunk_size=16)
LFM: Fields = GROUPED | dict(layer_types=["conv", FULL])
FALCON: Fields = TOKENS | dict(model_type="falcon", hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
FUSED: Fields = dict(converter=dict(fuse_qkv=True, fuse_gate_up_exps=True))
MIXTRAL: Fields = GROUPED | LOCAL_EXPERTS | dict(model_type="mixtral")
QWEN_VIT: Fields = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, patch_size=2, out_hidden_size=64)
CLASSIFIER: Fields = dict(kind="AutoModelForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"})


def rope(rope_type: str = "default", **more: object) -> Fields:
    return dict(rope_parameters=dict(rope_type=rope_type, rope_theta=100.0) | more)


def yarn(**more: object) -> Fields:
    return rope("yarn", factor=8.0, original_max_position_embeddings=32, **more)


def embedder(pooling: str) -> Fields:
    return dict(kind="AutoModel", pooling=pooling)


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
LONGROPE = rope("longrope", short_factor=[1, 1.2, 1.5, 2], long_factor=[1.5, 3, 7, 9], partial_rotary_factor=0.5)
DEEPSEEK_V2 = LATENT | yarn(mscale=0.7, mscale_all_dim=0.7) | dict(model_type="deepseek_v2", q_lora_rank=None)
NEXT = DELTA | SHARED | dict(model_type="qwen3_next")
QWEN35 = DELTA | dict(model_type="qwen3_5_text")

MODELS: dict[str, Fields] = {
    "llama": GROUPED | dict(model_type="llama", tie_word_embeddings=True),
    "llama-3": WIDE | LLAMA3 | dict(model_type="llama"),
    "llama-fused": WIDE
    | FUSED
    | rope("linear", factor=3.0)
    | dict(model_type="llama", attention_bias=True, mlp_bias=True),
    "mixtral": MIXTRAL,
    "mixtral-older": MIXTRAL,
    "ministral3": WIDE | yarn(mscale=1.0, mscale_all_dim=0.8, llama_4_scaling_beta=0.4) | dict(model_type="ministral3"),
    "smollm3": GROUPED | dict(model_type="smollm3", no_rope_layer_interval=2),
    "llama4": WIDE
    | LOCAL_EXPERTS
    | dict(model_type="llama4_text", intermediate_size_mlp=96, interleave_moe_layer_step=2, no_rope_layer_interval=2),
    "qwen2": GROUPED | yarn(beta_fast=8.0) | dict(model_type="qwen2"),
    "qwen2-moe": GROUPED | SHARED | dict(model_type="qwen2_moe"),
    "qwen2-5-vl": wrapped("qwen2_5_vl", GROUPED | rope(mrope_section=[2, 3, 3]), QWEN_VIT),
    "qwen3": WIDE | dict(model_type="qwen3"),
    "qwen3-embedder": WIDE | embedder("lasttoken") | dict(model_type="qwen3"),
    "qwen3-moe": WIDE | EXPERTS | dict(model_type="qwen3_moe", norm_topk_prob=True),
    "qwen3-vl": wrapped(
        "qwen3_vl",
        WIDE | rope(mrope_section=[4, 4, 4]),
        QWEN_VIT | dict(num_position_embeddings=4, deepstack_visual_indexes=[0]),
    ),
    "qwen3-next": NEXT,
    "qwen3-next-older": NEXT,
    "qwen3-5": QWEN35,
    "qwen3-5-older": QWEN35,
    "qwen3-5-moe": QWEN35 | SHARED | FUSED | dict(model_type="qwen3_5_moe_text"),
    "qwen4-exp": QWEN35
    | SHARED
    | rope(partial_rotary_factor=0.5)
    | dict(model_type="qwen4_exp_text", hc_count=2, hc_lowrank=32, output_gate_type="sigmoid", indexer_n_heads=17)
    | dict(indexer_kv_heads=1, indexer_head_dim=24, indexer_compress_ratio=4, indexer_budget=16, seed=7)
    | dict(ple_layer_ids=[1], ple_embed_dim=128, heads_per_ngram=2, ngram_vocab_size_base=23, split_ngram_parts=2),
    "gemma": WIDE | dict(model_type="gemma"),
    "gemma2": GEMMA | dict(model_type="gemma2", attn_logit_softcapping=2.0),
    "gemma3": GEMMA
    | dict(model_type="gemma3_text", num_hidden_layers=6)
    | dict(rope_parameters={FULL: rope("linear", factor=8.0)["rope_parameters"], LOCAL: dict(rope_theta=50.0)}),
    "gemma4": GEMMA4
    | dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=32)
    | dict(num_kv_shared_layers=2, use_double_wide_mlp=True),
    "gemma4-moe": GEMMA4
    | dict(hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
    | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    "glm4": WIDE | dict(model_type="glm4"),
    "glm4-moe": WIDE | ROUTED | dict(model_type="glm4_moe", attention_bias=True, use_qk_norm=True),
    "glm4-moe-lite": LATENT | dict(model_type="glm4_moe_lite", q_lora_rank=32),
    "deepseek-v2": DEEPSEEK_V2,
    "deepseek-v2-older": DEEPSEEK_V2,
    "deepseek-v3": LATENT
    | yarn(mscale=1.0, mscale_all_dim=1.0)
    | dict(model_type="deepseek_v3", q_lora_rank=32, n_group=3, topk_group=2, scoring_func="sigmoid"),
    "gpt-oss": WIDE | LOCAL_EXPERTS | yarn(truncate=False) | dict(model_type="gpt_oss", sliding_window=24),
    "minimax-m2": WIDE | LOCAL_EXPERTS | dict(model_type="minimax_m2", rotary_dim=8),
    "granite": GRANITE | dict(model_type="granite"),
    "granite-moe": GRANITE | LOCAL_EXPERTS | dict(model_type="granitemoe"),
    "granite-moe-shared": GRANITE | LOCAL_EXPERTS | dict(model_type="granitemoeshared", shared_intermediate_size=64),
    "granite-hybrid": HYBRID | LOCAL_EXPERTS,
    "granite-mamba": HYBRID | dict(num_local_experts=0, num_experts_per_tok=0),
    "nemotron-h": NEMOTRON | dict(hybrid_override_pattern="M*-"),
    "nemotron-h-moe": NEMOTRON
    | ROUTED
    | dict(hybrid_override_pattern="M*E", moe_latent_size=32, moe_shared_expert_intermediate_size=64),
    "lfm2": LFM | dict(model_type="lfm2", block_multiple_of=32),
    "lfm2-moe": LFM | EXPERTS | dict(model_type="lfm2_moe", num_dense_layers=1),
    "lfm3": WIDE | dict(model_type="lfm3", num_hidden_layers=3, layer_types=[LOCAL, "conv", FULL], sliding_window=24),
    "olmo2": GROUPED | dict(model_type="olmo2"),
    "olmo3": GROUPED
    | dict(model_type="olmo3", layer_types=[LOCAL, FULL], sliding_window=24)
    | dict(rope_parameters={FULL: yarn(attention_factor=1.3)["rope_parameters"], LOCAL: rope()["rope_parameters"]}),
    "olmoe": GROUPED | EXPERTS | dict(model_type="olmoe", intermediate_size=32),
    "cohere2": GROUPED
    | dict(model_type="cohere2", num_hidden_layers=4, sliding_window=24, logit_scale=0.7, rotary_pct=1),
    "phi": DENSE | dict(model_type="phi"),
    "phi-fused": DENSE | FUSED | dict(model_type="phi"),
    "phi3": GROUPED | dict(model_type="phi3", sliding_window=24),
    "phi3-longrope": GROUPED | LONGROPE | dict(model_type="phi3", original_max_position_embeddings=32),
    "gpt2": GPT | dict(model_type="gpt2"),
    "gpt-bigcode": GPT | dict(model_type="gpt_bigcode"),
    "starcoder2": GROUPED | dict(model_type="starcoder2"),
    "gpt-neox": DENSE | dict(model_type="gpt_neox", rotary_pct=0.5, use_parallel_residual=False),
    "falcon": FALCON | dict(num_kv_heads=1),
    "falcon-grouped": FALCON | dict(new_decoder_architecture=True, num_kv_heads=2),
    "bloom": TOKENS | dict(model_type="bloom", hidden_size=64, n_layer=2, n_head=4),
    "t5": T5 | dict(model_type="t5"),
    "t5-gated": GATED | dict(model_type="t5"),
    "umt5": GATED | dict(model_type="umt5", num_decoder_layers=2),
    "t5-encoder": T5 | dict(model_type="t5", kind="AutoModelForTextEncoding", pooling="mean"),
    "bert": DENSE | embedder("cls") | dict(model_type="bert"),
    "xlm-roberta": DENSE | embedder("mean") | dict(model_type="xlm-roberta", pad_token_id=1, type_vocab_size=1),
    "roberta-classifier": DENSE | CLASSIFIER | dict(model_type="roberta", pad_token_id=1),
    "distilbert-classifier": TOKENS
    | CLASSIFIER
    | dict(model_type="distilbert", dim=64, hidden_dim=96, n_layers=2, n_heads=4),
}
