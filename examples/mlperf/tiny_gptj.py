"""Saves a GPT-J with random weights in a new folder. It writes nonsense, in the words of articles.json."""

import argparse
import json
import math
import re
import struct
from pathlib import Path
from random import Random
from typing import Any

from samples import REFERENCE_PROMPT, read_samples

WIDTH, LAYERS = 36, 2
END = "<|endoftext|>"
# Enough that some summaries end by themselves, and others run to the limit.
END_BIAS = 3.2


def shapes(vocabulary: int) -> dict[str, list[int]]:
    biased = {"transformer.ln_f": [WIDTH], "lm_head": [vocabulary, WIDTH]}
    plain = {"transformer.wte": [vocabulary, WIDTH]}
    for layer in (f"transformer.h.{number}" for number in range(LAYERS)):
        biased[f"{layer}.ln_1"] = [WIDTH]
        biased[f"{layer}.mlp.fc_in"] = [4 * WIDTH, WIDTH]
        biased[f"{layer}.mlp.fc_out"] = [WIDTH, 4 * WIDTH]
        plain |= {f"{layer}.attn.{part}_proj": [WIDTH, WIDTH] for part in ("q", "k", "v", "out")}
    weights = {f"{name}.weight": shape for name, shape in (biased | plain).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def safetensors(vocabulary: int, seed: int) -> bytes:
    random, data = Random(seed), b""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, shape in shapes(vocabulary).items():
        middle = 1 if ".ln_" in name and name.endswith("weight") else 0
        values = [middle + random.random() - 0.5 for _ in range(math.prod(shape))]
        if name == "lm_head.bias":
            values[0] = END_BIAS
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def save(folder: Path, seed: int = 0) -> None:
    samples = read_samples(Path(__file__).with_name("articles.json"), REFERENCE_PROMPT)
    words = {word for it in samples for word in re.findall(r"\w+|[^\w\s]+", f"{it.prompt} {it.summary}")}
    vocabulary = {word: number for number, word in enumerate([END, "<unk>", *sorted(words)])}
    sizes = dict(vocab_size=len(vocabulary), n_embd=WIDTH, n_layer=LAYERS, n_head=3, rotary_dim=8, n_positions=2048)
    unchanged = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "config.json": {"model_type": "gptj", "bos_token_id": 0, "eos_token_id": 0, **sizes},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END},
        "tokenizer.json": {
            "added_tokens": [{"id": 0, "content": END, "special": True, **unchanged}],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        },
    }
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields))
    (folder / "model.safetensors").write_bytes(safetensors(len(vocabulary), seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    folder.mkdir(parents=True)
    save(folder)
