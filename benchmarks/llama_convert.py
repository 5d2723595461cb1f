"""Runs llama.cpp's converter on a checkpoint, and writes an F16 GGUF with a made-up tokenizer.

    python benchmarks/llama_convert.py LLAMA_CPP_SOURCE CHECKPOINT OUT

It is a process of its own because the converter needs the `gguf` package from its source tree.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def make_up_tokenizer(model: Any) -> None:
    """A byte-level BPE with a merge for each token, so that loading it counts in the time to start."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens, merges = sorted(ByteLevel.alphabet()), []
    for index in range(model.hparams["vocab_size"] - len(tokens)):
        first, second = tokens[index // 256], tokens[index % 256]
        tokens.append(first + second)
        merges.append(f"{first} {second}")
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list(tokens)
    model.gguf_writer.add_token_merges(merges)


def main() -> None:
    source, checkpoint, out = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion import get_model_class

    family = get_model_class(json.loads(Path(checkpoint, "config.json").read_text())["architectures"][0])
    family.set_vocab = make_up_tokenizer
    # The checkpoints have no layers for multi-token prediction.
    family.no_mtp = True
    sys.argv[1:] = [checkpoint, "--outtype", "f16", "--outfile", out]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main()
