"""Times a model beside an idle one and beside a busy one, in one server and in a server for each.

    python benchmarks/several_models.py target/release/penstock [PENSTOCK FLAG ...]

Each rate is a share of the model's rate alone, from the same round. Two busy models' shares are added.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

from server import Server, serve

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ROUNDS = 5
SECONDS = 4
# Tokens read and written.
WORK = {"decode": (1, 16), "prefill": (128, 1)}


def rate(work: tuple[int, int], server: Server, model: str) -> float:
    """Requests a second, sent one after another."""
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        body = {"model": model, "prompt": random.choices(range(100, 40000), k=work[0]), "max_tokens": work[1]}
        server.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        count += 1
    return count / (time.perf_counter() - start)


def main() -> None:
    binary, *flags = sys.argv[1:] or sys.exit(__doc__)
    flags = ["--speculate", "0", *flags]
    with ExitStack() as stack, ThreadPoolExecutor(len(MODELS)) as pool:
        apart = [stack.enter_context(serve(binary, model, *flags)) for model in MODELS]
        shared = stack.enter_context(serve(binary, MODELS[0], "--model-id", MODELS[1], *flags))
        for name, work in WORK.items():
            measure = partial(rate, work)
            shares: dict[str, list[float]] = {}
            for _ in range(ROUNDS):
                alone = list(map(measure, apart, MODELS))
                shares.setdefault("beside an idle model", []).append(measure(shared, MODELS[0]) / alone[0])
                for case, servers in {"both busy, one server": [shared] * 2, "both busy, two servers": apart}.items():
                    rates = pool.map(measure, servers, MODELS)
                    shares.setdefault(case, []).append(sum(own / base for own, base in zip(rates, alone)))
            for case, values in shares.items():
                print(f"{name}, {case}: {median(values):.0%}")


if __name__ == "__main__":
    main()
