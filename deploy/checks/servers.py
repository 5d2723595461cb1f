"""Starts real programs on loopback, and talks to them."""

import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

DEPLOY = Path(__file__).resolve().parent.parent
PENSTOCK = os.environ.get("PENSTOCK", str(DEPLOY.parent / "target/release/penstock"))
PATIENCE = 300
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """From below the range that the kernel gives to outgoing connections, one of which could take it meanwhile."""
    while True:
        port = random.randrange(10000, 32768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def fetch(port: int, route: str, body: dict[str, Any] | None = None) -> str:
    """A POST if there is a body. Any status but 200 raises."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"})
    with HTTP.open(request, timeout=PATIENCE) as reply:
        return str(reply.read().decode())


class Program:
    """A process with its log, which is killed at the end of a `with`."""

    def __init__(self, command: list[str], **variables: str) -> None:
        self.output = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(command, env=os.environ | variables, stdout=self.output, stderr=self.output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.output.close()

    def log(self) -> str:
        return Path(self.output.name).read_text()

    def wait_until(self, what: str, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if holds():
                    return
            time.sleep(0.05)
        raise SystemExit(f"{self.log()[-3000:]}\nfailed: it never came about that {what}")


class Replica(Program):
    def __init__(self, port: int, flags: str) -> None:
        own = f"--model-id google-t5/t5-small --device cpu --threads 1 --hostname 127.0.0.1 --port {port}"
        super().__init__([PENSTOCK, *own.split(), *flags.split()], LOG_LEVEL="info")
        self.port = port

    def wait_until_ready(self) -> None:
        self.wait_until("the replica is ready", lambda: fetch(self.port, "/health") is not None)

    def metric(self, name: str) -> float:
        lines = (line.split() for line in fetch(self.port, "/metrics").splitlines())
        return next((float(line[1]) for line in lines if line[:1] == [name]), 0)
