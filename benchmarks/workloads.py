"""The workloads of generation.py: their prompts, how Penstock is asked, and their peers' settings."""

import json
import os
import random
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import ik_peer
from server import Server
from shapes import CACHE, LINEAR, SHAPES, locate

# A peer's settings by name. Each runs some prompts and returns its tokens a second.
Settings = dict[str, Callable[[list[Any]], float]]
# Runs a GGUF file, and returns the times of prefill and of decoding.
Seconds = Callable[[Path, bool, int, int, list[Any]], tuple[float, float]]

CORES = len(os.sched_getaffinity(0))
FLAGS = {"16-bit": "", "float32": "--dtype float32", "int8": "--quantize int8", "int4": "--quantize int4"}
NO_DRAFTS = ["--speculate", "0"]


@dataclass
class Decoder:
    """Decodes `streams` prompts of random token ids at once, to a fixed length."""

    model: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    # Tokens read and written both count, unless the prompts are read before the timing starts.
    decode_only: bool = False
    # Each choice of weights, with the GGUF types that llama.cpp tries for it.
    weights = {"16-bit": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}

    def served(self, weights: str) -> list[str]:
        """Penstock's model, and then its flags."""
        return [locate(self.model), *FLAGS[weights].split(), *NO_DRAFTS]

    def prompts(self, turn: int) -> list[Any]:
        rng = random.Random(turn)
        tokens = range(100, SHAPES[self.model]["vocab_size"] if self.model in SHAPES else 40000)
        return [rng.choices(tokens, k=self.prompt_tokens) for _ in range(self.streams)]

    def prepare(self, server: Server, prompt: Any) -> None:
        if self.decode_only:
            server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})

    def request(self, server: Server, prompt: Any) -> int:
        body = {"prompt": prompt, "max_tokens": self.new_tokens, "temperature": 0, "ignore_eos": True}
        usage = server.post("/v1/completions", body)["usage"]
        # The first token comes with the prompt, as it does for the peers.
        return int(usage["completion_tokens"] - 1 if self.decode_only else usage["total_tokens"])

    def peer(self, weights: str, scratch: Path) -> Settings:
        import llama_peer

        def rate(seconds: Seconds, file: Path, option: bool, prompts: list[Any]) -> float:
            prefill, decode = seconds(file, option, CORES, self.new_tokens, prompts)
            if self.decode_only:
                return len(prompts) * (self.new_tokens - 1) / decode
            return len(prompts) * (len(prompts[0]) + self.new_tokens) / (prefill + decode)

        engines: list[tuple[str, str, Seconds]] = [("llama.cpp", " with flash attention", llama_peer.seconds)]
        if self.has_second_peer():
            engines.append(("ik_llama.cpp", " repacked", ik_peer.seconds))
        # K-quants need widths that are multiples of 256, which SmolLM2's are not.
        kinds = [kind for kind in self.weights[weights] if "_K" not in kind or self.model in SHAPES]
        return {
            f"{engine} {kind}{option * is_on}": partial(rate, seconds, file, is_on)
            for kind, file in llama_peer.prepare(self.model, kinds, scratch).items()
            for engine, option, seconds in engines
            for is_on in (False, True)
        }

    def has_second_peer(self) -> bool:
        """That fork's benchmark repeats one token, which would keep a mixture to a few experts."""
        return bool(ik_peer.PROGRAM) and (self.model not in SHAPES or self.model == "llama")


@dataclass
class Chat(Decoder):
    """An ordinary question, whose reply has nothing to copy, under the default speculation."""

    decode_only: bool = True
    weights = {"16-bit": Decoder.weights["16-bit"]}

    def served(self, weights: str) -> list[str]:
        return [self.model]

    def prompts(self, turn: int) -> list[Any]:
        from transformers import AutoTokenizer

        subjects = ["rain forms", "a bicycle stays upright", "vaccines work", "cheese is made", "birds migrate"]
        chat = [{"role": "user", "content": f"Explain at length how {subjects[turn % len(subjects)]}."}]
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]]


@dataclass
class SameFile(Decoder):
    """Penstock serves the very GGUF file that llama.cpp runs."""

    weights = {kind: [kind] for kind in ("Q8_0", "Q4_0", "Q4_K_M")}

    def served(self, weights: str) -> list[str]:
        import llama_peer

        return [str(llama_peer.prepare(self.model, [weights], CACHE)[weights]), *NO_DRAFTS]

    def has_second_peer(self) -> bool:
        return False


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
        return [self.model, *FLAGS[weights].split(), *NO_DRAFTS]

    def prompts(self, turn: int) -> list[Any]:
        pool, starts = english(), range(turn * self.count, (turn + 1) * self.count)
        if starts.stop * self.sentences > len(pool):
            raise SystemExit("there are too few sentences to give each round new ones: lower --rounds")
        return [self.prefix + " ".join(pool[start * self.sentences :][: self.sentences]) for start in starts]

    def prepare(self, server: Server, prompt: Any) -> None:
        """Encoding the source is timed too."""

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
    "decode-1b": Decoder("llama", streams=1, prompt_tokens=16, new_tokens=48),
    "decode-moe": Decoder("mixtral", streams=1, prompt_tokens=16, new_tokens=96),
    "decode-at-8k": Decoder(SMALL, streams=1, prompt_tokens=7937, new_tokens=128, decode_only=True),
    "chat-1": Chat(MEDIUM, streams=1, prompt_tokens=40, new_tokens=96),
    "batch-2": Decoder(MEDIUM, streams=2, prompt_tokens=16, new_tokens=64),
    "batch-4": Decoder(MEDIUM, streams=4, prompt_tokens=16, new_tokens=64),
    "batch-8": Decoder(MEDIUM, streams=8, prompt_tokens=16, new_tokens=64),
    "batch-16": Decoder(SMALL, streams=16, prompt_tokens=128, new_tokens=128),
    "prefill-2k": Decoder(SMALL, streams=1, prompt_tokens=2048, new_tokens=1),
    "prefill-1b": Decoder("llama", streams=1, prompt_tokens=512, new_tokens=1),
    "prefill-moe": Decoder("mixtral", streams=1, prompt_tokens=512, new_tokens=1),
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
