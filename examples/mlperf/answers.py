"""An accuracy run's answers, kept as they come so that the run can be resumed.

The file is JSON Lines: a header that says what was asked of which model, then an answer a line.
"""

import hashlib
import json
import math
import os
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from failure import Failure
from samples import Sample
from server import SETTINGS, Answer, Server

FORMAT = {"format": "penstock-mlperf-answers", "version": 1}
# Another processor's kernels move a float32 logprob by less than this.
LOGPROB_TOLERANCE = 1e-3


def describe(server: Server, samples: list[Sample], template: str) -> dict[str, Any]:
    """All that the answers depend on."""
    texts = json.dumps([asdict(sample) for sample in samples])
    return {
        "model": [server.info[name] for name in ("model_id", "model_sha", "model_dtype", "model_device_type")],
        "settings": SETTINGS | {"prompt_tokens": server.prompt_tokens},
        "template": template,
        "data": hashlib.sha256(texts.encode()).hexdigest(),
        "fingerprint": server.fingerprint(),
    }


class Answers:
    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        self.known: dict[int, Answer] = {}
        self.lock = threading.Lock()
        if not path.exists():
            # Renamed into place, so that the file never has half a header.
            draft = path.with_suffix(".draft")
            with draft.open("w") as file:
                print(json.dumps(FORMAT | run), file=file, flush=True)
                os.fsync(file.fileno())
            draft.rename(path)

        content = path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]
        header, *lines = whole.splitlines() or [b""]
        remedy = "Give another --output-dir, or delete the file to start again."
        if reason := objection(header, run):
            raise Failure(f"{path} {reason}. {remedy}")
        for number, line in enumerate(lines, 2):
            try:
                fields = json.loads(line)
                self.known[fields["index"]] = Answer(fields["tokens"], fields["text"])
            except (ValueError, KeyError, TypeError):
                raise Failure(f"line {number} of {path} is damaged. Delete that line to have it asked again.") from None
        self.file = path.open("a")
        self.file.truncate(len(whole))

    def add(self, index: int, answer: Answer) -> None:
        with self.lock:
            print(json.dumps({"index": index} | asdict(answer)), file=self.file, flush=True)
            self.known[index] = answer


def objection(header: bytes, run: dict[str, Any]) -> str | None:
    try:
        stored = json.loads(header)
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT["format"]:
        return "was not written by this example"
    if stored.get("version") != FORMAT["version"]:
        return f"has format version {stored.get('version')}, and this example reads version {FORMAT['version']}"
    others = {
        "model": f"another model, {stored.get('model')} and not {run['model']}",
        "settings": f"other settings, {stored.get('settings')} and not {run['settings']}",
        "template": "another --template",
        "data": "another data file or --max-examples",
    }
    for name, other in others.items():
        if stored.get(name) != run[name]:
            return f"holds answers for {other}"
    then, now = stored.get("fingerprint", []), run["fingerprint"]
    if len(then) != len(now) or not all(math.isclose(a, b, abs_tol=LOGPROB_TOLERANCE) for a, b in zip(then, now)):
        return "holds answers for another model: the name is the same, but its weights or their rounding changed"
    return None
