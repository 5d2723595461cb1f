"""Times Penstock and CTranslate2 on the same recordings and cores, in alternating rounds.

    pip install ctranslate2 transformers torch openai && apt install espeak-ng
    python benchmarks/speech.py target/release/penstock

Each goes from a WAV file of about 25 seconds of speech to its text, greedily, in a given language and without
timestamps. Penstock does so over HTTP, and its client shares the cores. CTranslate2 runs in this process on
transformers' features, with the threads and the batch size that a trial found fastest. Both warm up on the trial's
recordings, and no recording is heard twice.
"""

import argparse
import io
import os
import random
import statistics
import subprocess
import tempfile
import time
import wave
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import ctranslate2
import numpy
import torch
import transformers
from openai import DefaultHttpxClient, OpenAI
from server import serve

Transcribe = Callable[[list[bytes]], list[str]]

RATE = 16000
CORES = len(os.sched_getaffinity(0))
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
WHO = ["The miller", "An engineer", "My neighbour", "The old captain", "A young doctor", "Her brother", "The teacher"]
DID = ["repaired", "painted", "described", "measured", "photographed", "remembered", "inspected"]
WHAT = ["the wooden bridge", "a broken window", "the water wheel", "an empty house", "the garden wall", "a red boat"]
WHEN = ["this morning", "before dinner", "last winter", "on Tuesday", "after the storm", "at midnight", "in the rain"]


def recording(rng: random.Random) -> bytes:
    parts = zip(*(rng.sample(words, 6) for words in (WHO, DID, WHAT, WHEN)))
    command = ["espeak-ng", "-v", "en-us", "-s", "130", "--stdout", ". ".join(map(" ".join, parts)) + "."]
    spoken = numpy.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout[44:], "<i2")
    samples = numpy.interp(numpy.arange(0, len(spoken), 22050 / RATE), numpy.arange(len(spoken)), spoken)
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes(samples[: 30 * RATE].astype("<i2").tobytes())
    return file.getvalue()


def by_penstock(client: OpenAI, files: list[bytes]) -> list[str]:
    def ask(file: bytes) -> str:
        return str(client.audio.transcriptions.create(model="whisper", file=("a.wav", file), language="en").text)

    with ThreadPoolExecutor(len(files)) as clients:
        return list(clients.map(ask, files))


def by_peer(model: Any, processor: Any, size: int, files: list[bytes]) -> list[str]:
    def batch(first: int) -> list[str]:
        samples = [numpy.frombuffer(file[44:], "<i2").astype("f4") / 32768 for file in files[first : first + size]]
        features = numpy.ascontiguousarray(processor(samples, sampling_rate=RATE, return_tensors="np").input_features)
        results = model.generate(ctranslate2.StorageView.from_array(features), [PROMPT] * len(samples), beam_size=1)
        return [processor.decode(it.sequences_ids[0], skip_special_tokens=True).strip() for it in results]

    with ThreadPoolExecutor(model.num_workers) as workers:
        return [text for texts in workers.map(batch, range(0, len(files), size)) for text in texts]


def timed(transcribe: Transcribe, files: list[bytes]) -> tuple[float, list[str]]:
    # The last one's threads spin for a while.
    time.sleep(0.2)
    start = time.perf_counter()
    texts = transcribe(files)
    return time.perf_counter() - start, texts


def fastest_peer(folder: str, dtype: str, processor: Any, files: list[bytes]) -> tuple[str, Transcribe]:
    """All cores work on one batch, or each on a batch of its own."""
    settings: dict[str, Transcribe] = {}
    for workers in sorted({1, min(CORES, len(files))}):
        model = ctranslate2.models.Whisper(
            folder, compute_type=dtype, inter_threads=workers, intra_threads=CORES // workers
        )
        size = -(-len(files) // workers)
        by_peer(model, processor, 1, files[:workers])
        settings[f"{workers} × {CORES // workers} threads, batches of {size}"] = partial(
            by_peer, model, processor, size
        )
    if len(settings) == 1:
        return settings.popitem()
    return min(settings.items(), key=lambda setting: timed(setting[1], files)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int8"], choices=["float32", "int8"])
    parser.add_argument("--at-once", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(CORES)
    rng, processor = random.Random(0), transformers.AutoProcessor.from_pretrained(arguments.model)

    print(f"{arguments.model} on {CORES} cores, the median of {arguments.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(arguments.model).convert(folder, force=True)
        for dtype in arguments.dtypes:
            with serve(
                arguments.binary, arguments.model, "--quantize" if dtype == "int8" else "--dtype", dtype
            ) as server:
                direct = DefaultHttpxClient(trust_env=False)
                client = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", http_client=direct)
                ours = partial(by_penstock, client)
                for count in arguments.at_once:
                    trial, *rounds = [[recording(rng) for _ in range(count)] for _ in range(arguments.rounds + 1)]
                    setting, peer = fastest_peer(folder, dtype, processor, trial)
                    ours(trial)
                    report(f"{dtype}, {count} at once", setting, [(timed(ours, it), timed(peer, it)) for it in rounds])


def report(work: str, setting: str, rounds: list[tuple[tuple[float, list[str]], tuple[float, list[str]]]]) -> None:
    ratios = sorted(peer[0] / ours[0] for ours, peer in rounds)
    seconds = [statistics.median(it[side][0] for it in rounds) for side in (0, 1)]
    pairs = [pair for ours, peer in rounds for pair in zip(ours[1], peer[1])]
    same = statistics.mean(SequenceMatcher(None, ours.split(), peer.split()).ratio() for ours, peer in pairs)
    print(
        f"{work}: Penstock {seconds[0]:.2f} s, CTranslate2 {seconds[1]:.2f} s ({setting}); "
        f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f}); {same:.1%} of the words agree",
        flush=True,
    )


if __name__ == "__main__":
    main()
