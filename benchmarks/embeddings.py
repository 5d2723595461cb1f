"""Times Penstock, ONNX Runtime and sentence-transformers on the same sentences and cores, in alternating rounds.

    pip install sentence-transformers onnxruntime onnx
    python benchmarks/embeddings.py target/release/penstock

Each goes from text to unit vectors in float32. Penstock does so over HTTP, and its client shares the cores. The peers
run in this process, on batches sorted by length, with the graph and the batch size that a trial found fastest.
"""

import argparse
import base64
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from server import serve
from tokenizers import Tokenizer

Embed = Callable[[list[str]], Any]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256
BATCH_SIZES = (4, 8, 16, 32, 64)
REQUEST_TEXTS, CLIENTS = 128, 2
CORES = len(os.sched_getaffinity(0))
WORDS = (
    "the a of and to in was that for on with by from water river mill wheel town engineers steel pipe carried turned "
    "narrow hundred years morning valley turbine pressure gate opened slowly because nobody expected flooding "
    "downstream measurements, reservoir. hydroelectric penstock, sluices 1924 overflowed"
).split()


def sentences(count: int) -> list[str]:
    """Of 3 to 150 words, and half of them under 18, as in a mix of queries, titles and passages."""
    draw = random.Random(8)
    lengths = (min(150, max(3, round(draw.lognormvariate(2.9, 0.75)))) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)).capitalize() + "." for length in lengths]


@contextmanager
def penstock(binary: str) -> Iterator[Embed]:
    def ask(texts: list[str]) -> list[Any]:
        # The openai package asks for base64 too.
        reply = server.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        return [numpy.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in reply["data"]]

    def embed(texts: list[str]) -> Any:
        parts = [texts[start : start + REQUEST_TEXTS] for start in range(0, len(texts), REQUEST_TEXTS)]
        return numpy.concatenate(list(clients.map(ask, parts)))

    with serve(binary, MODEL, "--dtype", "float32") as server, ThreadPoolExecutor(CLIENTS) as clients:
        yield embed


def onnx_runtime(scratch: str) -> dict[str, Embed]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(session: Any, size: int, texts: list[str]) -> Any:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = numpy.argsort([-len(it) for it in ids]), numpy.empty((len(texts), 384), "f4")
        kind = numpy.int32 if "int32" in session.get_inputs()[0].type else numpy.int64
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            tokens, mask = numpy.zeros((2, len(batch), len(ids[batch[0]])), kind)
            for row, index in enumerate(batch):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": numpy.zeros_like(tokens)}
            vectors[batch] = (mask[:, None].astype("f4") @ session.run(None, inputs)[0])[:, 0]
        return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)

    graphs = {"exported": hf_hub_download(EXPORTED, "onnx/model.onnx"), "fused": f"{scratch}/fused.onnx"}
    optimize_model(graphs["exported"], "bert", num_heads=12, hidden_size=384).save_model_to_file(graphs["fused"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in graphs.items()}
    return {
        f"{name} graph, batches of {size}": partial(embed, session, size)
        for name, session in sessions.items()
        for size in BATCH_SIZES
    }


def sentence_transformers() -> dict[str, Embed]:
    torch.set_num_threads(CORES)
    model = SentenceTransformer(MODEL, device="cpu")
    return {f"batches of {size}": partial(model.encode, batch_size=size) for size in BATCH_SIZES[1:]}


def seconds(embed: Embed, texts: list[str]) -> float:
    # The last one's threads spin for a while.
    time.sleep(0.2)
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def fastest(name: str, settings: dict[str, Embed], texts: list[str]) -> tuple[str, Embed]:
    """The three that do best at first get a second try."""
    for embed in settings.values():
        embed(texts[:8])
    times = {setting: seconds(embed, texts) for setting, embed in settings.items()}
    finalists = sorted(times, key=times.__getitem__)[:3]
    best = min(finalists, key=lambda setting: min(times[setting], seconds(settings[setting], texts)))
    return f"{name} ({best})", settings[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--sentences", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    texts = sentences(arguments.sentences)

    with tempfile.TemporaryDirectory() as scratch, penstock(arguments.binary) as ours:
        peers = {"ONNX Runtime": onnx_runtime(scratch), "sentence-transformers": sentence_transformers()}
        rivals = dict([("Penstock", ours), *(fastest(name, settings, texts) for name, settings in peers.items())])
        vectors = [embed(texts) for embed in rivals.values()]
        rounds = [[seconds(embed, texts) for embed in rivals.values()] for _ in range(arguments.rounds)]

    print(f"{len(texts)} sentences on {CORES} cores, the median of {len(rounds)} rounds")
    for name, times, own in zip(rivals, zip(*rounds), vectors):
        rate, error = len(texts) / statistics.median(times), abs(own - vectors[-1]).max()
        print(f"{rate:8.1f} sentences/s  {name}; differs from sentence-transformers by at most {error:.1e}")
    ratios = sorted(min(times[1:]) / times[0] for times in rounds)
    print(f"Penstock is {statistics.median(ratios):.2f} times the faster peer ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
