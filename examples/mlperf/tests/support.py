"""What the tests share with the script that records transformers' answers."""

import json
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parent.parent
RECORDED = EXAMPLE / "tests/recorded.jsonl"


def records() -> list[dict[str, str]]:
    return list(json.loads((EXAMPLE / "articles.json").read_bytes()))


def records_with_a_long_one() -> list[dict[str, str]]:
    """The articles, and then one of more than 1,919 tokens."""
    short = records()
    return [*short, short[0] | {"input": " ".join(record["input"] for record in short * 4)}]
