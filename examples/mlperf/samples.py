"""The benchmark's data file, and the prompts made from it."""

import json
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Any

from failure import Failure

# Stanford Alpaca's prompt, to which MLPerf's GPT-J checkpoint was tuned.
REFERENCE_PROMPT = """\
Below is an instruction that describes a task, paired with an input that provides further context. \
Write a response that appropriately completes the request.

### Instruction:
{instruction}

### Input:
{input}

### Response:"""


@dataclass(frozen=True)
class Sample:
    prompt: str
    summary: str


def read_samples(path: Path, template: str, most: int | None = None) -> list[Sample]:
    keys = [*template_keys(template), "output"]
    samples = []
    for number, record in enumerate(read_records(path)[:most], 1):
        texts = {key: text_under(key, record, f"record {number} of {path}") for key in keys}
        samples.append(Sample(template.format_map(texts), texts["output"]))
    if not samples:
        raise Failure(f"{path} has no records. It should hold a list of objects with {quoted(keys)}.")
    return samples


def template_keys(template: str) -> list[str]:
    remedy = "Name a record's keys in braces, as in 'summarize: {input}', and double any other brace."
    try:
        keys = [key for _, key, _, _ in Formatter().parse(template) if key is not None]
        template.format_map(dict.fromkeys(keys, ""))
    except (ValueError, LookupError, AttributeError) as error:
        raise Failure(f"--template cannot be read: {error}. {remedy}") from None
    if not keys:
        raise Failure(f"--template names no key, so every prompt would be the same. {remedy}")
    return keys


def read_records(path: Path) -> list[Any]:
    """A JSON list, or one object after another, as in JSON Lines."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        # Windows-1252 is taken only if nothing in the file looks like UTF-8, whose damage it would hide.
        if error.encoding != "utf-8" or not content.decode(errors="ignore").isascii():
            raise Failure(f"{path} is not {error.encoding} at byte {error.start}. Save it as UTF-8.") from None
        text = content.decode("cp1252", errors="replace")

    records: list[Any] = []
    decoder, place = json.JSONDecoder(strict=False), 0
    while place < len(text):
        if text[place].isspace():
            place += 1
            continue
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise Failure(f"{path} is not JSON: {error}. It should hold a list of objects.") from None
        records += value if isinstance(value, list) else [value]
    return records


def text_under(key: str, record: Any, where: str) -> str:
    if not isinstance(record, dict):
        raise Failure(f"{where} is {json.dumps(record)[:40]}. It should be an object with `{key}`.")
    names = [key] if key in record else [name for name in record if name.strip().lower() == key.lower()]
    if len(names) != 1:
        remedy = "Keep the reference summary under that key." if key == "output" else "--template can name others."
        raise Failure(f"{where} has no `{key}`. Its keys are {quoted(list(record)) or 'none'}. {remedy}")
    text = record[names[0]]
    if not isinstance(text, str):
        raise Failure(f"in {where}, `{key}` is {json.dumps(text)[:40]}. It should be a text.")
    return text


def quoted(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)
