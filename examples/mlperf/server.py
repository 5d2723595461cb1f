"""Starts Penstock, and asks it for summaries as the GPT-J reference asks transformers."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from failure import Failure

SETTINGS = {"num_beams": 4, "min_new_tokens": 30, "max_new_tokens": 128, "early_stopping": True}
PROMPT_TOKENS = 1919
SECONDS_TO_WAIT_FOR_ROOM = 600
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str


@contextmanager
def started(binary: str, flags: list[str], log: Path) -> Iterator[str]:
    """Gives the URL of a new server, which ends with this process even if that is killed."""
    prctl = ctypes.CDLL(None).prctl
    try:
        process = subprocess.Popen(
            [binary, *flags],
            env=os.environ | {"HOSTNAME": "127.0.0.1", "PORT": "0", "LOG_LEVEL": "info"},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        raise Failure(f"cannot run {binary}: {error.strerror}. Run `cargo build --release`, or set PENSTOCK.") from None
    try:
        assert process.stderr
        for line in map(bytes.decode, process.stderr):
            sys.stderr.write(line)
            if listening := re.search(r"listening on (http://[^,]+)", line):
                break
        else:
            raise Failure(f"Penstock ended with status {process.wait()} before it served. Its reason is above.")
        threading.Thread(target=keep, args=(process.stderr, log), daemon=True).start()
        yield listening[1]
    finally:
        process.kill()
        process.wait()


def keep(lines: Iterator[bytes], log: Path) -> None:
    with log.open("wb", buffering=0) as file:
        for line in lines:
            file.write(line)


class Server:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        # A proxy from the environment could not reach a server on this machine, and would be timed with any other.
        self.opener = build_opener(ProxyHandler({}))
        self.info = self.call("/info", timeout=10)
        if not isinstance(self.info, dict) or "is_encoder_decoder" not in self.info:
            raise Failure(f"{self.url} is not a Penstock server. Check --url.")
        if (task := self.info.get("task", "text-generation")) != "text-generation":
            raise Failure(f"{self.info['model_id']} is for {task}. Summaries need a model that generates text.")

        room = self.info["max_total_tokens"] - SETTINGS["max_new_tokens"]
        if room < 1:
            raise Failure(
                f"the server takes {self.info['max_total_tokens']} tokens in all, which leaves no room beside "
                f"{SETTINGS['max_new_tokens']} new ones. Raise --max-total-tokens, if the model has more positions."
            )
        self.prompt_tokens: int = min(PROMPT_TOKENS, self.info["max_input_tokens"])
        if not self.info["is_encoder_decoder"]:
            self.prompt_tokens = min(self.prompt_tokens, room)

    def fit(self, prompt: str) -> str:
        """Keeps a long prompt's start, as the reference does. The server's own `truncate` would keep its end."""
        while (excess := len(tokens := self.call("/tokenize", {"inputs": prompt})) - self.prompt_tokens) > 0:
            # A token that the tokenizer adds has no place in the text, and is added again.
            typed = [token for token in tokens if token["stop"] > 0]
            if excess >= len(typed):
                raise Failure(f"none of the prompt fits in {self.prompt_tokens} tokens. Raise the server's limits.")
            text = prompt.encode()
            end = min(typed[-excess - 1]["stop"], typed[-excess]["start"], len(text) - 1)
            prompt = text[:end].decode(errors="ignore")
        return prompt

    def summarize(self, prompt: str) -> Answer:
        reply = self.call("/generate", {"inputs": prompt, "parameters": SETTINGS | {"details": True}})
        return Answer([token["id"] for token in reply["details"]["tokens"]], reply["generated_text"])

    def fingerprint(self) -> list[float]:
        """Logprobs of a few greedy tokens. They tell apart two sets of weights that are served under one name."""
        parameters = {"num_beams": 1, "do_sample": False, "min_new_tokens": 8, "max_new_tokens": 8, "details": True}
        reply = self.call("/generate", {"inputs": "The town said", "parameters": parameters})
        return [token["logprob"] for token in reply["details"]["tokens"]]

    def call(self, route: str, body: object = None, timeout: float | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = Request(self.url + route, None if body is None else json.dumps(body).encode(), headers)
        deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_ROOM
        while True:
            try:
                with self.opener.open(request, timeout=timeout) as response:
                    return json.load(response)
            except HTTPError as error:
                # We keep within the server's limit, but its other clients may not.
                if error.code == 429 and time.monotonic() < deadline:
                    time.sleep(0.2)
                    continue
                remedy = " Set API_KEY to the server's key." if error.code == 401 else ""
                said = error.read(500).decode(errors="replace")
                raise Failure(f"{request.full_url} answered {error.code}: {said}{remedy}") from None
            except (OSError, HTTPException, ValueError) as error:
                raise Failure(f"no answer from {request.full_url}: {error}. Is Penstock running there?") from None
