"""ik_llama.cpp, a fork that is tuned for CPUs, through its own `llama-batched-bench`."""

import os
import subprocess
from pathlib import Path

PROGRAM = os.environ.get("IK_BATCHED_BENCH", "")


def seconds(file: Path, repack: bool, threads: int, new_tokens: int, prompts: list[list[int]]) -> tuple[float, float]:
    """As `llama_peer.seconds`, but the program makes up prompts of the same sizes, and does not sample."""
    length, streams = len(prompts[0]), len(prompts)
    context = streams * -(-(length + new_tokens) // 256) * 256
    flags = f"-npp {length} -ntg {max(1, new_tokens - 1)} -npl {streams} -c {context} -t {threads} --no-mmap".split()
    command = [PROGRAM, "-m", str(file), *flags, *["-rtr"] * repack]
    result = subprocess.run(command, cwd=file.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = result.stdout.decode(errors="replace")
    table = [[cell.strip() for cell in line.split("|")] for line in log.splitlines() if line.startswith("|")]
    if result.returncode != 0 or len(table) < 3:
        raise SystemExit(f"ik_llama.cpp cannot run {file}:\n{log[-2000:]}")
    row = dict(zip(table[0], table[-1]))
    return float(row["T_PP s"]), float(row["T_TG s"]) if new_tokens > 1 else 0.0
