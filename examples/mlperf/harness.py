"""One LoadGen test: its settings, the system under test, and its logs."""

import json
import struct
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from tempfile import NamedTemporaryFile
from typing import Any

import mlperf_loadgen as loadgen
from failure import Failure


def settings_for(scenario: str, accuracy: bool, count: int, rate: float | None, user_conf: Path | None) -> Any:
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, scenario)
    settings.mode = loadgen.TestMode.AccuracyOnly if accuracy else loadgen.TestMode.PerformanceOnly
    content = user_conf.read_bytes() if user_conf else b""
    # A copy without any byte-order mark, after which LoadGen would silently skip the first line.
    with NamedTemporaryFile(buffering=0) as copy:
        copy.write(content.decode(json.detect_encoding(content), errors="replace").encode())
        # This first reads the benchmark's own mlperf.conf, which is built into LoadGen.
        if settings.FromConfig(copy.name, "gptj", scenario) != 0:
            raise Failure(f"LoadGen cannot read {user_conf}. It should have lines like `gptj.Server.target_qps = 2`.")
    if not user_conf:
        # Each sample once.
        settings.min_duration_ms = 0
        settings.min_query_count = settings.max_query_count = count
    if rate:
        settings.server_target_qps = settings.offline_expected_qps = rate
    settings.performance_sample_count_override = min(settings.performance_sample_count_override or count, count)
    # LoadGen would report tokens a second by taking every summary to have 69.
    settings.infer_token_latencies = False
    return settings


def run_test(settings: Any, count: int, answer: Callable[[int], list[int]], at_once: int, folder: Path) -> list[int]:
    """Has `answer` give the tokens for each sample that LoadGen issues, and returns those samples' indexes.

    The first exception in `answer` is raised here. LoadGen cannot be told of a failure and goes on waiting, so the
    process must then leave by `os._exit`.
    """
    issued: list[int] = []
    outcome: SimpleQueue[Exception | None] = SimpleQueue()
    pool = ThreadPoolExecutor(at_once)

    def respond(query_id: int, index: int) -> None:
        try:
            tokens = array("q", answer(index))
            address, length = tokens.buffer_info()
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query_id, address, length * tokens.itemsize)])
        except Exception as error:
            outcome.put(error)

    def issue(queries: list[Any]) -> None:
        for query in queries:
            issued.append(query.index)
            pool.submit(respond, query.id, query.index)

    def test() -> None:
        try:
            logs = loadgen.LogSettings()
            logs.log_output.outdir = str(folder)
            logs.enable_trace = False
            system = loadgen.ConstructSUT(issue, lambda: None)
            library = loadgen.ConstructQSL(count, count, lambda _: None, lambda _: None)
            loadgen.StartTestWithLogSettings(system, library, settings, logs)
            pool.shutdown()
            loadgen.DestroyQSL(library)
            loadgen.DestroySUT(system)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    # On a thread of its own, which leaves this one to hear of a failure or of Ctrl-C.
    threading.Thread(target=test, daemon=True).start()
    if error := outcome.get():
        raise error
    return issued


def logged_tokens(folder: Path) -> dict[int, list[int]]:
    """The accuracy log, which has each sample's tokens as 64-bit integers in hex."""
    entries = json.loads((folder / "mlperf_log_accuracy.json").read_text())
    return {it["qsl_idx"]: [token for (token,) in struct.iter_unpack("q", bytes.fromhex(it["data"]))] for it in entries}
