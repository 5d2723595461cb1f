"""Random bfloat16 checkpoints with the widths of published models, for speed alone.

A shape that is cut loses layers and vocabulary in the same proportion, so the `lm_head` keeps its share of a token's
work. A mixture also keeps only a quarter of its experts, of which a token takes the published number. So a token reads
as much of each layer as in the whole model, and a prompt gives each expert four times the rows.

The checkpoints are written once, under $XDG_CACHE_HOME/penstock-benchmarks. Delete that folder after changing a shape.
"""

import json
import os
import random
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "penstock-benchmarks"
LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
SHAPES: dict[str, dict[str, Any]] = {
    # Llama 3.2 1B, whole.
    "llama": dict(
        model_type="llama", num_hidden_layers=16, vocab_size=128256, tie_word_embeddings=True, hidden_size=2048,
        intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8, rms_norm_eps=1e-5,
        max_position_embeddings=131072, rope_theta=500000,
    ),
    # Many small experts, at the widths of Granite 3 1B-A400M, whole.
    "mixtral": dict(
        model_type="mixtral", num_hidden_layers=24, vocab_size=49152, tie_word_embeddings=False, hidden_size=1024,
        intermediate_size=512, num_local_experts=32, num_experts_per_tok=8, num_attention_heads=16,
        num_key_value_heads=8, rms_norm_eps=1e-5, max_position_embeddings=8192, rope_theta=100000,
    ),
    # Qwen3.5-0.8B's text model, whole.
    "qwen3.5": dict(
        model_type="qwen3_5_text", num_hidden_layers=24, layer_types=[LINEAR, LINEAR, LINEAR, FULL] * 6,
        vocab_size=248320, tie_word_embeddings=True, hidden_size=1024, intermediate_size=3584, rms_norm_eps=1e-6,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256, max_position_embeddings=262144,
        linear_num_key_heads=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        rope_parameters=dict(
            rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25,
            mrope_section=[11, 11, 10], mrope_interleaved=True,
        ),
    ),
    # Gemma 4 E2B's text model, with 7 of its 35 layers: 3 of the 15 that have their own KV, and 4 of the 20 that share.
    # Each part needs a full layer, so 2 of the 7 are full, where 1 in 5 is published.
    "gemma4": dict(
        model_type="gemma4_text", num_hidden_layers=7, num_kv_shared_layers=4,
        layer_types=[SLIDING, SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL], sliding_window=512,
        vocab_size=52480, vocab_size_per_layer_input=52480, tie_word_embeddings=True, final_logit_softcapping=30.0,
        hidden_size=1536, hidden_size_per_layer_input=256, intermediate_size=6144, use_double_wide_mlp=True,
        num_attention_heads=8, num_key_value_heads=1, head_dim=256, global_head_dim=512, rms_norm_eps=1e-6,
        max_position_embeddings=131072,
        rope_parameters={
            SLIDING: dict(rope_type="default", rope_theta=1e4),
            FULL: dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
        },
    ),
    # gpt-oss-20b, with 4 of its 24 layers and 8 of its 32 experts, which are in bfloat16 and not MXFP4.
    "gpt-oss": dict(
        model_type="gpt_oss", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, sliding_window=128,
        vocab_size=33536, tie_word_embeddings=False, hidden_size=2880, intermediate_size=2880, rms_norm_eps=1e-5,
        num_local_experts=8, num_experts_per_tok=4, swiglu_limit=7.0,
        num_attention_heads=64, num_key_value_heads=8, head_dim=64, attention_bias=True,
        max_position_embeddings=131072, rope_theta=150000,
        rope_scaling=dict(
            rope_type="yarn", factor=32.0, original_max_position_embeddings=4096,
            beta_fast=32.0, beta_slow=1.0, truncate=False,
        ),
    ),
    # DeepSeek-V3's routing, query rank and RoPE at DeepSeek-V2-Lite's widths, with 4 of the latter's 27 layers and 16
    # of its 64 experts. Its one dense layer is among those left out.
    "deepseek": dict(
        model_type="deepseek_v3", num_hidden_layers=4, first_k_dense_replace=0, num_nextn_predict_layers=0,
        vocab_size=15104, tie_word_embeddings=False, hidden_size=2048, intermediate_size=10944, rms_norm_eps=1e-6,
        n_routed_experts=16, num_experts_per_tok=6, n_shared_experts=2, moe_intermediate_size=1408,
        scoring_func="sigmoid", n_group=8, topk_group=4, norm_topk_prob=True, routed_scaling_factor=2.5,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=1536, kv_lora_rank=512,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, max_position_embeddings=163840, rope_theta=10000,
        rope_scaling=dict(
            type="yarn", factor=40, original_max_position_embeddings=4096,
            beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0,
        ),
    ),
}  # fmt: skip
# Each tensor repeats a tile of this many random values. It is a prime, so no two rows of a matrix are the same.
TILE = 1_048_573


def locate(model: str) -> str:
    """A shape's folder, which is written if need be. Any other name is returned as it is."""
    if model not in SHAPES:
        return model
    if not (CACHE / model / "config.json").exists():
        write_checkpoint(SHAPES[model], CACHE / model)
    return str(CACHE / model)


def write_checkpoint(shape: dict[str, Any], folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    # Transformers edits the dictionaries that it is given.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(shape))))
    tensors, tied = revert_weight_conversion(model, model.state_dict()), shape["tie_word_embeddings"]
    if tied:
        del tensors["lm_head.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(tensors, tied, folder / "model.safetensors")

    # Prompts are token ids, so the tokenizer only has to name each token.
    vocabulary = {f"t{token}": token for token in range(shape["vocab_size"])}
    Tokenizer(models.WordLevel(vocabulary, unk_token="t0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
    # The config comes last, as it marks the folder as complete.
    common = {"architectures": [type(model).__name__], "dtype": "bfloat16", "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(shape | common, indent=2))


def distribution(name: str, dimensions: int, tied: bool) -> tuple[float, float]:
    """The mean and the standard deviation of a tensor's values."""
    if name.endswith("k_norm.weight"):
        # Gemma 4 does not scale its scores, so keys of unit size would give subnormal probabilities, which are slow.
        return 0.06, 0.0
    if dimensions == 1 and name.endswith((".weight", ".layer_scalar")):
        return 1.0, 0.0
    if name.endswith("embed_tokens.weight") and not tied:
        # A token's own embedding must outweigh what attention adds to all tokens alike, or they take the same experts.
        return 0.0, 4.0
    return 0.0, 0.02


def write_weights(tensors: dict[str, Any], tied: bool, path: Path) -> None:
    """Streams values for the meta `tensors` to a safetensors file, since that library wants them all in memory."""
    import torch

    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    noise, rng = torch.randn(TILE, generator=torch.Generator().manual_seed(0)), random.Random(0)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors.items():
            mean, deviation = distribution(name, tensor.ndim, tied)
            tile = (mean + deviation * noise.roll(rng.randrange(TILE))).bfloat16().view(torch.int16).numpy()
            for written in range(0, tensor.numel(), TILE):
                file.write(tile[: tensor.numel() - written])
