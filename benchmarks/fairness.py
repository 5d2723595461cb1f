"""Times a light key's first token beside a key that floods the server, and how two flooding keys divide the tokens.

    python benchmarks/fairness.py target/release/penstock [MODEL [PENSTOCK FLAG ...]]

The server runs 16 requests at once, for want of something else in each case. It is merely full when the heavy key keeps
15 open, which leaves no queue. It is flooded when that key keeps 96 open, and sends each again soon after a 429.
"""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from statistics import mean, quantiles

from server import NO_PROXY, Server, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES, FULL, FLOOD = 16, 15, 96
# The heavy key's prompts, the range of its outputs, and the light key's prompts, in tokens.
PROMPT, OUTPUTS, LIGHT_PROMPT = 64, (32, 96), 32
PROBES, WARM_UP_SECONDS, WEIGHT_SECONDS = 40, 5, 30
CASES = {
    "slots": ["--max-concurrent-requests", str(PLACES)],
    "places in the batch": ["--max-batch-size", str(PLACES)],
    "KV cache": ["--max-batch-total-tokens", str(PLACES * (PROMPT + OUTPUTS[1])), "--max-total-tokens", "256"],
}


def complete(server: Server, key: str, read: int, written: int) -> None:
    body = {"prompt": random.choices(range(100, 40000), k=read), "max_tokens": written, "ignore_eos": True}
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    url = f"http://127.0.0.1:{server.port}/v1/completions"
    with NO_PROXY.open(urllib.request.Request(url, json.dumps(body | {"temperature": 0}).encode(), headers)) as reply:
        reply.read()


@contextmanager
def sending(server: Server, key: str, clients: int) -> Iterator[None]:
    """Its last requests end with the server."""
    is_over = threading.Event()

    def client() -> None:
        while not is_over.is_set():
            with suppress(ConnectionError, HTTPException):
                try:
                    complete(server, key, PROMPT, random.randint(*OUTPUTS))
                except urllib.error.URLError:
                    time.sleep(random.uniform(0.1, 0.3))

    for _ in range(clients):
        threading.Thread(target=client, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def tokens_of(server: Server, name: str) -> float:
    with NO_PROXY.open(f"http://127.0.0.1:{server.port}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    own = (line for line in lines if line.startswith("penstock_key_generated_tokens{") and f'key="{name}"' in line)
    return sum(float(line.split()[-1]) for line in own)


def first_token_ms(server: Server, key: str) -> float:
    """A refusal of the light key ends the benchmark."""
    time.sleep(random.uniform(0.2, 0.6))
    start = time.perf_counter()
    complete(server, key, LIGHT_PROMPT, 1)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    binary, *rest = sys.argv[1:] or sys.exit(__doc__)
    model, *flags = rest or [MODEL]
    with tempfile.TemporaryDirectory() as folder:
        file, keys = ["--api-keys-file", f"{folder}/keys.yaml"], {}
        for name, weight in {"light": 1, "heavy": 1, "triple": 3}.items():
            command = [binary, "key", name, "--weight", str(weight), *file]
            keys[name] = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

        @contextmanager
        def loaded(limits: list[str], **clients: int) -> Iterator[Server]:
            with ExitStack() as stack:
                server = stack.enter_context(serve(binary, model, "-g", "0", *file, *limits, *flags))
                for name, count in clients.items():
                    stack.enter_context(sending(server, keys[name], count))
                time.sleep(WARM_UP_SECONDS)
                yield server

        for case, limits in CASES.items():
            means = []
            for load, clients in {"merely full": FULL, "flooded": FLOOD}.items():
                with loaded(limits, heavy=clients) as server:
                    before, start = tokens_of(server, "heavy"), time.perf_counter()
                    times = [first_token_ms(server, keys["light"]) for _ in range(PROBES)]
                    rate = (tokens_of(server, "heavy") - before) / (time.perf_counter() - start)
                means.append(mean(times))
                said = f"mean {means[-1]:.0f} ms, p90 {quantiles(times, n=10)[-1]:.0f} ms"
                print(f"short of {case}, {load}: TTFT {said}; the heavy key gets {rate:.0f} tokens/s", flush=True)
            print(f"short of {case}: the flood makes the mean TTFT {means[1] / means[0]:.2f} times as long")
            with loaded(limits, heavy=FLOOD // 2, triple=FLOOD // 2) as server:
                heavy, triple = tokens_of(server, "heavy"), tokens_of(server, "triple")
                time.sleep(WEIGHT_SECONDS)
                ratio = (tokens_of(server, "triple") - triple) / (tokens_of(server, "heavy") - heavy)
            print(f"short of {case}: a weight of 3 gets {ratio:.2f} times the tokens of a weight of 1", flush=True)


if __name__ == "__main__":
    main()
