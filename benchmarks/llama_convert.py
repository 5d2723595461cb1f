"""Runs llama.cpp's converter on a checkpoint whose tokenizer it does not know, and writes an F16 GGUF without one.

    python benchmarks/llama_convert.py LLAMA_CPP_SOURCE CHECKPOINT OUT

It is a process of its own because the converter needs the `gguf` package from its source tree.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def leave_out_tokenizer(model: Any) -> None:
    model.gguf_writer.add_tokenizer_model("no_vocab")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def main() -> None:
    source, checkpoint, out = sys.argv[1:]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion import get_model_class

    family = get_model_class(json.loads(Path(checkpoint, "config.json").read_text())["architectures"][0])
    family.set_vocab = leave_out_tokenizer
    # The checkpoints have no layers for multi-token prediction.
    family.no_mtp = True
    sys.argv[1:] = [checkpoint, "--outtype", "f16", "--outfile", out]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main()
