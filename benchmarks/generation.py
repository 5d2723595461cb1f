"""Times Penstock's generation beside llama.cpp or CTranslate2, for the table in docs/performance.md. It needs Linux.

    pip install torch transformers sentencepiece gguf ctranslate2==4.9.4
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38
    python benchmarks/generation.py target/release/penstock [WORKLOAD[:WEIGHTS] ...]

Penstock is called over HTTP, and its client shares the cores. The peer runs in this process, at the setting that a
trial found fastest. The rounds alternate between the two, each on new prompts, so that no prefix cache helps.

The workloads on the random checkpoints of shapes.py run only when they are named, as in '*-gemma4:16-bit'. For those
beside llama.cpp, set LLAMA_CPP to its source tree, such as vendor/llama.cpp in llama-cpp-python's source archive.
The workloads 'gguf-*' give both engines the same file.
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from server import Server, serve
from shapes import CACHE, LINEAR, SHAPES, locate

# A peer's settings by name. Each runs some prompts and returns its tokens a second.
Settings = dict[str, Callable[[list[Any]], float]]

CORES = len(os.sched_getaffinity(0))
FLAGS = {"16-bit": "", "float32": "--dtype float32", "int8": "--quantize int8", "int4": "--quantize int4"}


@dataclass
class Decoder:
    """Decodes `streams` prompts of random token ids at once, to a fixed length. Tokens read and written both count."""

    model: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    # Each choice of weights, with the GGUF types that llama.cpp tries for it.
    weights = {"16-bit": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}

    def served(self, weights: str) -> list[str]:
        """Penstock's model, and then its flags."""
        return [locate(self.model), *FLAGS[weights].split()]

    def prompts(self, turn: int) -> list[Any]:
        rng = random.Random(turn)
        tokens = range(100, SHAPES[self.model]["vocab_size"] if self.model in SHAPES else 40000)
        return [rng.choices(tokens, k=self.prompt_tokens) for _ in range(self.streams)]

    def request(self, server: Server, prompt: Any) -> int:
        body = {"prompt": prompt, "max_tokens": self.new_tokens, "temperature": 0, "ignore_eos": True}
        return int(server.post("/v1/completions", body)["usage"]["total_tokens"])

    def peer(self, weights: str, scratch: Path) -> Settings:
        import llama_peer

        return {
            f"llama.cpp {kind}{' with flash attention' * flash}": partial(
                llama_peer.rate, file, flash, CORES, self.new_tokens
            )
            for kind, file in llama_peer.prepare(self.model, self.weights[weights], scratch).items()
            for flash in (False, True)
        }


@dataclass
class SameFile(Decoder):
    """Penstock serves the very GGUF file that llama.cpp runs."""

    weights = {kind: [kind] for kind in ("Q8_0", "Q4_0", "Q4_K_M")}

    def served(self, weights: str) -> list[str]:
        import llama_peer

        return [str(llama_peer.prepare(self.model, [weights], CACHE)[weights])]


@dataclass
class EncoderDecoder:
    """Runs `count` texts, `streams` at a time, each until the model ends it. Tokens written count."""

    model: str
    streams: int
    count: int
    prefix: str
    sentences: int
    # CTranslate2's options. Penstock reads the same values from the model's generation_config.json.
    decoding: dict[str, float]
    weights = ("float32", "int8")

    def served(self, weights: str) -> list[str]:
        return [self.model, *FLAGS[weights].split()]

    def prompts(self, turn: int) -> list[Any]:
        pool, starts = english(), range(turn * self.count, (turn + 1) * self.count)
        if starts.stop * self.sentences > len(pool):
            raise SystemExit("there are too few sentences to give each round new ones: lower --rounds")
        return [self.prefix + " ".join(pool[start * self.sentences :][: self.sentences]) for start in starts]

    def request(self, server: Server, prompt: Any) -> int:
        parameters = {"max_new_tokens": self.decoding["max_decoding_length"], "details": True}
        return int(
            server.post("/generate", {"inputs": prompt, "parameters": parameters})["details"]["generated_tokens"]
        )

    def peer(self, weights: str, scratch: Path) -> Settings:
        import ctranslate2
        from transformers import AutoTokenizer

        folder = ctranslate2.converters.TransformersConverter(self.model).convert(str(scratch / "ctranslate2"))
        translator = ctranslate2.Translator(folder, compute_type=weights, intra_threads=CORES)
        translator.translate_batch([["</s>"]], max_decoding_length=4, beam_size=1)
        tokenizer = AutoTokenizer.from_pretrained(self.model)

        def rate(batch: int, prompts: list[Any]) -> float:
            sources = [tokenizer.tokenize(prompt, add_special_tokens=True) for prompt in prompts]
            start = time.perf_counter()
            results = translator.translate_batch(sources, max_batch_size=batch, return_end_token=True, **self.decoding)
            return sum(len(result.hypotheses[0]) for result in results) / (time.perf_counter() - start)

        batches = {self.streams, max(1, self.streams // 2)}
        return {f"CTranslate2 {weights} in batches of {batch}": partial(rate, batch) for batch in batches}


@dataclass
class Bandwidth:
    """Decodes one stream in `penstock bench`, without a peer, after a prompt of each of the `lengths`."""

    model: str
    lengths: tuple[int, ...]
    weights = Decoder.weights

    def measure(self, binary: str, weights: str, rounds: int) -> str:
        command = [binary, "bench", "--model-id", locate(self.model), "--device", "cpu", "--json"]
        command += f"--batch-sizes 1 --lengths {','.join(map(str, self.lengths))} --rounds {rounds}".split()
        result = subprocess.run([*command, *FLAGS[weights].split()], stdout=subprocess.PIPE)
        if result.returncode != 0:
            raise SystemExit(f"penstock bench cannot measure {self.model}")
        report = json.loads(result.stdout)

        def describe(size: dict[str, Any]) -> str:
            if "skipped" in size:
                return f"skipped, as {size['skipped']}"
            rate, share, work, tokens = map(
                size["decode"].get, ("tokens_per_second", "share_of_peak", "work", "tokens")
            )
            return f"{rate:.1f} tokens/s, {1000 / rate:.1f} ms and {work / tokens / 1e6:.0f} MB each, {share:.0%}"

        sizes = "; ".join(f"after {size['length']} tokens {describe(size)}" for size in report["sizes"])
        return f"of {report['peak_bytes_per_second'] / 1e9:.1f} GB/s: {sizes}"


Workload = Decoder | EncoderDecoder
SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TRANSLATE = "translate English to German: "
GREEDY: dict[str, float] = {"beam_size": 1, "max_decoding_length": 96}
BEAMS = {
    "beam_size": 4,
    "length_penalty": 2.0,
    "no_repeat_ngram_size": 3,
    "min_decoding_length": 55,
    "max_decoding_length": 141,
}
WORKLOADS: dict[str, Workload] = {
    "decode-1": Decoder(MEDIUM, streams=1, prompt_tokens=16, new_tokens=128),
    "batch-16": Decoder(SMALL, streams=16, prompt_tokens=128, new_tokens=128),
    "prefill-2k": Decoder(SMALL, streams=1, prompt_tokens=2048, new_tokens=1),
    "translate-1": EncoderDecoder("google/flan-t5-base", 1, 4, TRANSLATE, 1, GREEDY),
    "translate-32": EncoderDecoder("google/flan-t5-base", 32, 64, TRANSLATE, 1, GREEDY),
    "summarize-beams": EncoderDecoder("facebook/bart-large-cnn", 4, 4, "", 14, BEAMS),
}
# A hybrid is also timed at a long context, which only its full-attention layers should feel.
LENGTHS = {shape: (32, 4096) if LINEAR in config.get("layer_types", ()) else (32,) for shape, config in SHAPES.items()}
SHAPE_WORKLOADS: dict[str, Decoder | Bandwidth] = {
    **{f"bandwidth-{shape}": Bandwidth(shape, LENGTHS[shape]) for shape in SHAPES},
    **{f"decode-{shape}": Decoder(shape, streams=1, prompt_tokens=1, new_tokens=48) for shape in SHAPES},
    **{f"prefill-{shape}": Decoder(shape, streams=1, prompt_tokens=512, new_tokens=1) for shape in SHAPES},
    "gguf-decode": SameFile("llama", streams=1, prompt_tokens=1, new_tokens=48),
    "gguf-prefill": SameFile("llama", streams=1, prompt_tokens=512, new_tokens=1),
    "gguf-batch": SameFile("llama", streams=16, prompt_tokens=1, new_tokens=24),
}


def english() -> list[str]:
    """Plain sentences of mixed length from Python's built-in help, so that no data set is needed."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = sorted({it for it in re.split(r"(?<=\.) ", text) if re.fullmatch(r"[A-Z][A-Za-z ,;]{40,220}\.", it)})
    random.Random(0).shuffle(found)
    return found


def penstock_rate(server: Server, workload: Workload, prompts: list[Any]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(workload.streams) as clients:
        return sum(clients.map(partial(workload.request, server), prompts)) / (time.perf_counter() - start)


def compare(binary: str, workload: Workload, weights: str, rounds: int) -> str:
    trial, *timed = map(workload.prompts, range(1 + rounds))
    served = [*workload.served(weights), "--speculate", "0"]
    with tempfile.TemporaryDirectory() as scratch, serve(binary, *served) as server:
        settings = workload.peer(weights, Path(scratch))
        best = max(settings, key=lambda name: settings[name](trial))
        penstock_rate(server, workload, trial)
        rates = [(penstock_rate(server, workload, prompts), settings[best](prompts)) for prompts in timed]
        memory = server.memory_mib()
    ratios, (ours, theirs) = sorted(ours / theirs for ours, theirs in rates), map(median, zip(*rates))
    spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    own = f"Penstock {ours:.0f} tokens/s in {memory:.0f} MiB, up in {server.start_seconds:.1f} s"
    return f"ratio {spread}; {own}; {best} {theirs:.0f} tokens/s"


def fill_cache(workload: Workload | Bandwidth, weights: str) -> None:
    locate(workload.model)
    if isinstance(workload, Decoder) and workload.model in SHAPES:
        import llama_peer

        llama_peer.convert_shape(workload.model)
        workload.served(weights)


def main() -> None:
    workloads: dict[str, Workload | Bandwidth] = {**WORKLOADS, **SHAPE_WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument(
        "workloads", nargs="*", help=f"of {', '.join(workloads)}, such as batch-16:int8; * matches any text"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", help="another model of the same family, by its name on the hub")
    parser.add_argument("--prepare", action="store_true", help="only write the shapes' checkpoints and GGUF files")
    arguments = parser.parse_intermixed_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    known = [f"{name}:{weights}" for name, workload in workloads.items() for weights in workload.weights]
    rows = []
    for wanted in arguments.workloads or WORKLOADS:
        matching = [row for row in known if fnmatch(row, wanted) or fnmatch(row.split(":")[0], wanted)]
        rows += matching or parser.error(f"there is no workload {wanted}; choose from {', '.join(known)}")

    workloads = {name: replace(it, model=arguments.model or it.model) for name, it in workloads.items()}
    for row in rows:
        name, weights = row.split(":")
        fill_cache(workloads[name], weights)
    if arguments.prepare:
        return

    print(f"{CORES} cores, the median of {arguments.rounds} rounds")
    for row in rows:
        name, weights = row.split(":")
        workload = workloads[name]
        if isinstance(workload, Bandwidth):
            figures = workload.measure(arguments.binary, weights, arguments.rounds)
        else:
            figures = compare(arguments.binary, workload, weights, arguments.rounds)
        print(f"{row:28}{figures}", flush=True)


if __name__ == "__main__":
    main()
