"""Runs MLPerf's GPT-J summarization benchmark on Penstock. What follows `--` goes to the server."""

import argparse
import fcntl
import json
import math
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from answers import Answers, describe
from failure import Failure
from harness import logged_tokens, run_test, settings_for
from samples import REFERENCE_PROMPT, Sample, read_samples
from server import Answer, Server, started
from tqdm import tqdm


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--model-path", type=Path, help="a folder or an archive to serve; never taken for a hub id")
    model.add_argument("--model-id", help="a hub model to serve")
    model.add_argument("--url", help="a Penstock server that is running; API_KEY has its key")
    add = parser.add_argument
    add("--dataset-path", type=Path, required=True, help="records with `instruction`, `input` and `output`")
    add("--max-examples", type=int, help="take only the file's first records")
    add("--template", default=REFERENCE_PROMPT, help="the prompt, as in 'summarize: {input}' (default: GPT-J's)")
    add("--scenario", choices=["Offline", "Server"], default="Offline")
    add("--accuracy", action="store_true", help="score the summaries rather than time them")
    add("--target-qps", type=float, help="queries a second that Server issues, or Offline expects (default: 1)")
    add("--user-conf", type=Path, help="LoadGen's user.conf; with it, a run has the benchmark's full length")
    add("--output-dir", type=Path, default=Path("results"), help="gets a folder SCENARIO/MODE (default: results)")
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    for name in ("max_examples", "target_qps"):
        if (value := getattr(flags, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if flags.url and flags.server_flags:
        parser.error("a server that is already running cannot be given flags")
    return flags


def run(flags: argparse.Namespace, cleanup: ExitStack) -> None:
    samples = read_samples(flags.dataset_path, flags.template, flags.max_examples)
    settings = settings_for(flags.scenario, flags.accuracy, len(samples), flags.target_qps, flags.user_conf)
    folder = flags.output_dir / flags.scenario / ("accuracy" if flags.accuracy else "performance")
    claim(folder)

    url = flags.url
    if not url:
        built = Path(__file__).resolve().parent.parent.parent / "target/release/penstock"
        binary = os.environ.get("PENSTOCK") or (str(built) if built.exists() else "penstock")
        # Penstock never takes an absolute path for a hub id.
        model = flags.model_id or str(flags.model_path.expanduser().resolve())
        # LoadGen repeats samples, and the benchmark lets no work be kept from one query for another.
        fair = [] if flags.accuracy else ["--disable-prefix-cache"]
        arguments = ["--model-id", model, *fair, *flags.server_flags]
        url = cleanup.enter_context(started(binary, arguments, folder / "server.log"))
    server = Server(url)
    stored = Answers(folder / "answers.jsonl", describe(server, samples, flags.template)) if flags.accuracy else None
    resumed = len(stored.known) if stored else 0
    if resumed:
        print(f"Resuming: {resumed} of {len(samples)} samples are answered.", file=sys.stderr)
    prompts = fit_prompts(server, samples)
    cut = sum(prompt != sample.prompt for prompt, sample in zip(prompts, samples))
    progress = cleanup.enter_context(tqdm(total=len(samples), initial=resumed, unit="sample", disable=None))

    def answer(index: int) -> list[int]:
        if stored and index in stored.known:
            return stored.known[index].tokens
        try:
            summary = server.summarize(prompts[index])
        except Failure as error:
            kept = " The answers so far are kept: the same command resumes." if stored else ""
            raise Failure(f"record {index + 1} failed, so the run has no result: {error}{kept}") from None
        if stored:
            stored.add(index, summary)
        progress.update()
        return summary.tokens

    (folder / "result.json").unlink(missing_ok=True)
    issued = run_test(settings, len(samples), answer, server.info["max_concurrent_requests"], folder)
    progress.close()

    result: dict[str, Any] = {"model": server.info["model_id"], "prompt_tokens": server.prompt_tokens, "cut": cut}
    if stored:
        result |= {"resumed": resumed, "scores": scores(folder, stored.known, samples)}
    else:
        print((folder / "mlperf_log_summary.txt").read_text().partition("Test Parameters Used")[0].rstrip("=\n"))
        repeated = len(issued) - len({prompts[index] for index in issued})
        result |= {"issued": len(issued), "repeated": repeated}
        if not flags.user_conf:
            warn("LoadGen judged one pass over the file. A run of the benchmark's length needs --user-conf.")
        if flags.url:
            warn("Unless this server has --disable-prefix-cache, prompts that it has seen before flatter this result.")
    (folder / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps(result, indent=2))


def claim(folder: Path) -> None:
    """Locks the folder until this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder / ".lock", os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Failure(f"another run is writing to {folder}. Wait for it, or give another --output-dir.") from None


def fit_prompts(server: Server, samples: list[Sample]) -> list[str]:
    def fit(index: int) -> str:
        try:
            return server.fit(samples[index].prompt)
        except Failure as error:
            raise Failure(f"record {index + 1} cannot be tokenized: {error}") from None

    with ThreadPoolExecutor(server.info["validation_workers"]) as pool:
        fitted = pool.map(fit, range(len(samples)))
        return list(tqdm(fitted, "Tokenizing", len(samples), leave=False, disable=None))


def scores(folder: Path, answers: dict[int, Answer], samples: list[Sample]) -> dict[str, float]:
    # Its imports are slow, and only an accuracy run that has ended needs them.
    from rouge import score

    indexes = range(len(samples))
    logged = logged_tokens(folder)
    if sorted(logged) != list(indexes) or any(logged[index] != answers[index].tokens for index in indexes):
        raise Failure(f"LoadGen's log in {folder} lacks some answers. Check what --user-conf or audit.config sets.")
    return score([answers[index].text for index in indexes], [sample.summary for sample in samples])


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> int:
    flags = parse_flags()
    try:
        with ExitStack() as cleanup:
            run(flags, cleanup)
        return 0
    except Failure as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {error.filename or 'a file'}: {error.strerror}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
    return 1


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # After a failure LoadGen still waits for its answers, and Python would wait for the requests in flight.
    os._exit(status)
