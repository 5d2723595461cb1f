"""Runs Penstock on the CPU for a benchmark, and talks to it over HTTP."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    pid: int
    port: int
    start_seconds: float

    def post(self, route: str, body: object) -> Any:
        url, headers = f"http://127.0.0.1:{self.port}{route}", {"content-type": "application/json"}
        with NO_PROXY.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)

    def memory_mib(self) -> float:
        """The proportional set size of the server and its shards, in which shared pages count once."""
        threads = Path(f"/proc/{self.pid}/task").glob("*/children")
        pids = [self.pid, *(int(pid) for children in threads for pid in children.read_text().split())]
        lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


@contextmanager
def serve(binary: str, model: str, *flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [binary, "--model-id", model, "--device", "cpu", "--hostname", "127.0.0.1", "--port", str(port), *flags]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while subprocess.run([binary, "health", "--port", str(port)], capture_output=True).returncode != 0:
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"Penstock did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Server(process.pid, port, time.perf_counter() - start)
            # A restart changes no reply, and would pass for slowness.
            log.seek(0)
            if errors := [line for line in log if " ERROR " in line]:
                raise SystemExit(f"Penstock logged errors, so its times mean nothing:\n{''.join(errors)}")
        finally:
            process.terminate()
