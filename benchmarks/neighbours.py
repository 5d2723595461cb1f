"""Times Penstock with more threads than cores, and beside processes that never sleep.

    python benchmarks/neighbours.py target/release/penstock [PENSTOCK FLAG ...]

Each rate is a share of the undisturbed one from the same round. Beside it stands the share of the cores that the
system's scheduler owes to Penstock's threads.
"""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from server import Server, serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CORES = len(os.sched_getaffinity(0))
ROUNDS = 5
# Tokens read and written.
WORK = {"decode": (1, 64), "prefill": (512, 1)}
# Threads, and busy neighbours.
CASES = [(CORES, 0), (2 * CORES, 0), (8 * CORES, 0), (CORES, CORES // 2), (CORES, CORES)]


@contextmanager
def busy(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def seconds(server: Server, read: int, written: int) -> float:
    prompt, start = random.choices(range(100, 40000), k=read), time.perf_counter()
    server.post("/v1/completions", {"prompt": prompt, "max_tokens": written, "temperature": 0, "ignore_eos": True})
    return time.perf_counter() - start


def main() -> None:
    binary, *flags = sys.argv[1:] or sys.exit(__doc__)
    with ExitStack() as stack:
        servers = {
            threads: stack.enter_context(serve(binary, MODEL, "--speculate", "0", "--threads", str(threads), *flags))
            for threads in dict(CASES)
        }
        for name, work in WORK.items():
            times: list[list[float]] = [[] for _ in CASES]
            for _ in range(ROUNDS):
                for (threads, neighbours), own in zip(CASES, times):
                    with busy(neighbours):
                        own.append(seconds(servers[threads], *work))
            for (threads, neighbours), own in zip(CASES[1:], times[1:]):
                share, owed = median(alone / it for alone, it in zip(times[0], own)), threads / (threads + neighbours)
                print(f"{name}, {threads} threads, {neighbours} neighbours: {share:.0%} of the rate, {owed:.0%} owed")


if __name__ == "__main__":
    main()
