"""Restarts two replicas in turn behind deploy/haproxy.cfg, under load. Every reply must equal its undisturbed one.

The argument is the number of restarts, 2 if it is left out. No client tries a request again.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from servers import DEPLOY, PATIENCE, Program, Replica, fetch, free_port

FLAGS = "--drain-delay 2 --max-batch-total-tokens 8192"
PROMPT = "translate English to German: The old bridge is closed, so we take the ferry."
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0}
REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("/generate", {"inputs": PROMPT, "parameters": {}}),
    ("/generate", {"inputs": PROMPT, "parameters": {"num_beams": 2}}),
    ("/generate_stream", {"inputs": PROMPT, "parameters": {"do_sample": True, "seed": 7, "max_new_tokens": 30}}),
    ("/generate_stream", {"inputs": PROMPT, "parameters": {"max_new_tokens": 150, "ignore_eos": True}}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"stream": True}),
]


def answer(port: int, route: str, body: dict[str, Any]) -> list[object]:
    """The reply or its events, without the ids and times that differ between two of them."""
    text = fetch(port, route, body)
    events = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")] or [text]
    replies = [{"done": True} if event == "[DONE]" else json.loads(event) for event in events]
    return [reply.get("choices", reply) for reply in replies]


@dataclass
class Load:
    port: int
    expected: list[list[object]]
    enough: Event = field(default_factory=Event)
    replies: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def client(self, kind: int) -> None:
        route, body = REQUESTS[kind]
        while not self.enough.is_set():
            try:
                if (reply := answer(self.port, route, body)) != self.expected[kind]:
                    self.failures.append(f"{route} ended with {reply[-1]}")
            except Exception as error:
                self.failures.append(f"{route}: {error!r}")
            self.replies.append(route)


def restart(old: Replica, proxy: Program, stack: ExitStack) -> tuple[Replica, int]:
    """The new replica once it has served, and how many streams the old one finished after its signal."""
    old.wait_until("it has requests", lambda: old.metric("tgi_batch_current_size") > 0)
    old.process.terminate()
    if status := old.process.wait(PATIENCE):
        raise SystemExit(f"{old.log()[-3000:]}\nfailed: SIGTERM ended a replica with {status}")
    new = stack.enter_context(Replica(old.port, FLAGS))
    new.wait_until_ready()
    proxy.wait_until("the proxy uses the new replica", lambda: new.metric("tgi_request_success") > 0)
    return new, old.log().partition("stopping:")[2].count("POST /generate_stream")


def main(restarts: int) -> None:
    with ExitStack() as stack:
        replicas = [stack.enter_context(Replica(free_port(), FLAGS)) for _ in range(2)]
        for replica in replicas:
            replica.wait_until_ready()
        load = Load(free_port(), [answer(replicas[0].port, *request) for request in REQUESTS])
        assert "error" not in json.dumps(load.expected), load.expected
        ports = {"PENSTOCK_LISTEN": load.port, "PENSTOCK_FIRST": replicas[0].port, "PENSTOCK_SECOND": replicas[1].port}
        addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        proxy = stack.enter_context(Program(["haproxy", "-db", "-f", str(DEPLOY / "haproxy.cfg")], **addresses))
        proxy.wait_until("the proxy answers", lambda: fetch(load.port, "/info"))

        drained = 0
        with ThreadPoolExecutor(2 * len(REQUESTS)) as clients:
            try:
                for kind in 2 * list(range(len(REQUESTS))):
                    clients.submit(load.client, kind)
                for turn in range(restarts):
                    replicas[turn % 2], streams = restart(replicas[turn % 2], proxy, stack)
                    drained += streams
            finally:
                load.enough.set()
        print(
            f"rolling restart: {len(load.failures)} of {len(load.replies)} requests failed over {restarts} restarts;"
            f" {drained} streams ended on a replica that was stopping"
        )
        if load.failures or not drained:
            raise SystemExit("\n".join([proxy.log(), *load.failures[:10]]))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
