"""Times sixteen streams on sixteen adapters of rank 16 against sixteen streams on their base.

    python benchmarks/adapters.py target/release/penstock [--model MODEL] [--targets NAME ...] [PENSTOCK FLAG ...]

The model is a shape of shapes.py or a folder with a model.safetensors. The adapters are random, and by default adapt
every linear layer. One server answers both loads in turn, and each share is of the base's rate in the same round.
"""

import argparse
import json
import random
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from server import Server, serve
from shapes import locate

STREAMS, RANK, PROMPT_TOKENS, NEW_TOKENS = 16, 16, 8, 64
LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def shapes_of(model: Path, targets: list[str]) -> dict[str, list[int]]:
    """Those of an adapter's tensors."""
    with (model / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    shapes = {}
    for name, tensor in header.items():
        module = name.removesuffix(".weight")
        if module.rsplit(".", 1)[-1] in targets:
            shapes[f"base_model.model.{module}.lora_A.weight"] = [RANK, tensor["shape"][1]]
            shapes[f"base_model.model.{module}.lora_B.weight"] = [tensor["shape"][0], RANK]
    return shapes


def write_adapter(folder: Path, shapes: dict[str, list[int]]) -> None:
    entries, end = {}, 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + 2 * rows * columns
        entries[name] = {"dtype": "F16", "shape": [rows, columns], "data_offsets": [start, end]}
    header, tile = json.dumps(entries).encode(), struct.pack("<4099e", *(random.gauss(0, 0.01) for _ in range(4099)))
    folder.mkdir()
    values = (tile * (end // len(tile) + 1))[:end]
    (folder / "adapter_model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def rate(server: Server, adapters: list[str | None]) -> float:
    """The tokens a second of one stream for each of them."""

    def stream(adapter: str | None) -> None:
        body = {"prompt": random.choices(range(100, 30000), k=PROMPT_TOKENS), "max_tokens": NEW_TOKENS}
        server.post("/v1/completions", body | {"model": adapter, "temperature": 0, "ignore_eos": True})

    start = time.perf_counter()
    with ThreadPoolExecutor(len(adapters)) as pool:
        list(pool.map(stream, adapters))
    return len(adapters) * NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--model", default="llama")
    parser.add_argument("--targets", nargs="+", default=LINEAR_LAYERS)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    model, names = locate(args.model), [f"tune-{number}" for number in range(STREAMS)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_adapter(Path(folder, name), shapes_of(Path(model), args.targets))
        with serve(args.binary, model, "--lora-dir", folder, "--speculate", "0", *flags) as server:
            print(f"the first round, which loads the adapters: {rate(server, [*names]):.1f} tokens/s")
            rounds = [(rate(server, [None] * STREAMS), rate(server, [*names])) for _ in range(args.rounds)]
    base, adapted = (median(rates) for rates in zip(*rounds))
    shares = sorted(adapted / base for base, adapted in rounds)
    print(f"the base: {base:.1f} tokens/s; {STREAMS} adapters: {adapted:.1f} tokens/s")
    print(f"{median(shares):.0%} of the base's rate, from {shares[0]:.0%} to {shares[-1]:.0%} by round")


if __name__ == "__main__":
    main()
