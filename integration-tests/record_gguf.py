"""Records what llama.cpp's converter makes of each family's tiny model, and what transformers answers for that model.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python integration-tests/record_gguf.py [NAME ...]

It rewrites `recorded/gguf/NAME.json`, which has the file's metadata and shapes but no weights. Those are made up from
the GGUF tensors' names, here and in `gguf_weights/files.rs`. To learn where each belongs in transformers' model,
the converter is first run on a model whose weights are all different.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import conversion
import gguf
import numpy
import torch
import transformers
from gguf_models import MODELS, VOCABULARY
from record import Json, generate, kind_of, weights, write
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

# The first model's weights are the multiples of this. They stay below 1, so that an added 1 can be told.
STEP = 2.0**-19


def convert(folder: Path, hparams: Json, options: Json) -> tuple[Json, Tensors]:
    kind = conversion.get_model_class(conversion.get_model_architecture(hparams, conversion.ModelType.TEXT))
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True, hparams=hparams, **options)
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()
    file = gguf.GGUFReader(folder / "model.gguf")
    own = file.fields["general.architecture"].contents()
    metadata = {key: it.contents() for key, it in file.fields.items() if key.startswith((own, "general.architecture"))}
    return metadata, {it.name: torch.tensor(it.data) for it in file.tensors}


def split_experts(_: Json, tensors: Tensors, saved: Tensors) -> None:
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): it for index, it in enumerate(tensors.pop(name))}


def whole_kv_b(metadata: Json, tensors: Tensors, saved: Tensors) -> None:
    for length in ("key_length", "value_length"):
        metadata[f"deepseek2.attention.{length}"] = metadata.pop(f"deepseek2.attention.{length}_mla")
    metadata["deepseek2.attention.head_count_kv"] = metadata["deepseek2.attention.head_count"]
    for layer in range(metadata["deepseek2.block_count"]):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = saved[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]


def whole_qkvz(metadata: Json, tensors: Tensors, saved: Tensors) -> None:
    del metadata["qwen3next.attention.recurrent_layers"], metadata["qwen3next.full_attention_interval"]
    for layer in [name.split(".")[1] for name in tensors if "attn_gate" in name]:
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = saved[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]


def unmerged(metadata: Json, tensors: Tensors, _: Tensors) -> None:
    values, heads = metadata["qwen35.ssm.inner_size"], metadata["qwen35.ssm.time_step_rank"]
    merges = ("attn_qkv_gate", "attn_qkv", "attn_gate", values), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads)
    for merged, first, second, rows in merges:
        for name in [name for name in tensors if merged in name]:
            both = tensors.pop(name)
            tensors |= {name.replace(merged, first): both[:-rows], name.replace(merged, second): both[-rows:]}


# These give a file the layout that earlier converters wrote.
OLDER: dict[str, Callable[[Json, Tensors, Tensors], None]] = {
    "mixtral-older": split_experts,
    "deepseek-v2-older": whole_kv_b,
    "qwen3-next-older": whole_qkvz,
    "qwen3-5-older": unmerged,
}


def made_up(name: str, shape: list[int]) -> torch.Tensor:
    """Q8_0 holds a matrix of these exactly."""
    values = weights(name, shape)
    return -values.exp() if name.endswith("ssm_a") else (values * 256).floor() / 256


def record(name: str, folder: Path) -> Json:
    fields = deepcopy(MODELS[name])
    options, pooling, kind = fields.pop("converter", {}), fields.pop("pooling", None), fields.pop("kind", None)
    config = transformers.AutoConfig.for_model(**deepcopy(fields))
    kind = getattr(transformers, kind) if kind else kind_of(config)
    kind.from_config(config).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}))
    if pooling:
        (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "pooling"}]))
        (folder / "pooling").mkdir()
        (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))

    saved = load_file(folder / "model.safetensors")
    sizes = {key: it.numel() for key, it in saved.items() if it.is_floating_point()}
    values = torch.arange(sum(sizes.values())) * STEP
    assert values[-1] < 1

    def save() -> None:
        parts = zip(sizes, values.split(list(sizes.values())))
        saved.update({key: part.reshape(saved[key].shape).clone() for key, part in parts})
        save_file(saved, folder / "model.safetensors")

    save()
    # The converter reads some fields under the names that published configs have, and transformers has since changed.
    written = transformers.AutoConfig.from_pretrained(folder).to_dict()
    metadata, tensors = convert(folder, written | {k: v for k, v in fields.items() if "_config" not in k}, options)
    if name in OLDER:
        OLDER[name](metadata, tensors, saved)
    factors = {key: tensors.pop(key).tolist() for key in list(tensors) if key.startswith("rope_")}
    for key, tensor in tensors.items():
        wanted = made_up(key, list(tensor.shape))
        if key.endswith("ssm_a"):
            tensor, wanted = (-tensor).log(), (-wanted).log()
        shift = float(tensor.min() >= 1)
        values[((tensor - shift) / STEP).round().long()] = wanted - shift
    save()

    network = kind.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()
    ids = numpy.random.default_rng(0).integers(4, VOCABULARY, 40).tolist()
    case: Json = {"inputs": " ".join(f"t{token}" for token in ids)}
    if network.can_generate():
        parameters = {"max_new_tokens": 8, "min_new_tokens": 8}
        case |= {"parameters": parameters} | generate(network, ids, parameters)
    else:
        output: Any = network(torch.tensor([ids]))[0][0]
        pooled = {"cls": output[0], "lasttoken": output[-1], "mean": output.mean(0), None: output}[pooling]
        case["embedding" if pooling else "logits"] = [round(it, 5) for it in pooled.tolist()]
    shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
    return {"metadata": metadata, "factors": factors, "shapes": shapes, "cases": [case]}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or MODELS:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            write(f"gguf/{name}", record(name, Path(scratch)))


if __name__ == "__main__":
    main()
