"""Times SmolVLM-256M's first token for one photo in Penstock, llama.cpp and transformers, in alternating rounds.

    pip install torch torchvision transformers pillow sentencepiece
    LLAMA_CPP=path/to/llama.cpp python benchmarks/images.py target/release/penstock path/to/llama-server

Each goes from a JPEG file to a token, with 16-bit weights. Every round has another photo, so no cache helps. The
servers are asked over HTTP, and transformers runs in this process. A peer has the setting that a trial found fastest.
llama.cpp's own converter, in the folder LLAMA_CPP, writes its GGUF files once.
"""

import argparse
import base64
import io
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from server import NO_PROXY, Server, serve
from shapes import CACHE

# It takes a JPEG file, and returns the number of the prompt's tokens and the first token's text.
Ask = Callable[[bytes], tuple[int, str]]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What is in the picture?"}
CORES = len(os.sched_getaffinity(0))


def photo(seed: int) -> bytes:
    """A phone's 12 megapixels, with shapes at several scales and enough grain for a file of about 3 MB."""
    draw, size = numpy.random.default_rng(seed), (4032, 3024)
    layers = [Image.fromarray(draw.integers(256, size=(side * 3, side * 4, 3), dtype="u1")) for side in (2, 24, 500)]
    coarse, fine, grain = (layer.resize(size, Image.Resampling.BICUBIC) for layer in layers)
    Image.blend(Image.blend(coarse, fine, 0.3), grain, 0.15).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def over_http(server: Server, file: bytes) -> tuple[int, str]:
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + base64.b64encode(file).decode()}}
    body = {"messages": [{"role": "user", "content": [image, QUESTION]}], "max_tokens": 1, "temperature": 0}
    reply = server.post("/v1/chat/completions", body)
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]


def converted(name: str, *flags: str) -> Path:
    out, source = CACHE / name, Path(os.environ.get("LLAMA_CPP", ""), "convert_hf_to_gguf.py")
    if out.exists():
        return out
    if not source.exists():
        raise SystemExit(f"there is no {out} yet: set LLAMA_CPP to the folder of llama.cpp's convert_hf_to_gguf.py")
    checkpoint, unfinished = snapshot_download(MODEL, ignore_patterns=["onnx/*"]), out.with_suffix(".unfinished")
    CACHE.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, str(source), checkpoint, "--outtype", "f16", "--outfile", str(unfinished), *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"llama.cpp cannot convert {MODEL}:\n{result.stderr}")
    return unfinished.rename(out)


@contextmanager
def llama_server(binary: str, *flags: str) -> Iterator[Server]:
    files = ["--model", converted("smolvlm.gguf"), "--mmproj", converted("mmproj-smolvlm.gguf", "--mmproj")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--host", "127.0.0.1", "--port", port, "--threads", CORES, "--device", "none", "--no-mmproj-offload"]
    command = [str(word) for word in (binary, *files, *place, "--parallel", 1, "--ctx-size", 4096, *flags)]
    start = time.perf_counter()
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"llama-server did not start:\n{log.read()}")
                time.sleep(0.1)
            printed = Path(log.name).read_text(errors="replace")
            if "system_info" in printed and "AVX2 = 1" not in printed and "NEON = 1" not in printed:
                print("This llama.cpp has no vector instructions, so its time misleads: build it with GGML_NATIVE.")
            yield Server(process.pid, port, time.perf_counter() - start)
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    try:
        NO_PROXY.open(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


def in_transformers(dtype: torch.dtype) -> Ask:
    torch.set_num_threads(CORES)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def ask(file: bytes) -> tuple[int, str]:
        chat = [{"role": "user", "content": [{"type": "image", "image": Image.open(io.BytesIO(file))}, QUESTION]}]
        how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat, **how).to(dtype)
        tokens = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0]
        return len(tokens) - 1, processor.decode(tokens[-1])

    return ask


def timed(ask: Ask, file: bytes) -> tuple[float, int, str]:
    # The last one's threads spin for a while.
    time.sleep(0.2)
    start = time.perf_counter()
    tokens, text = ask(file)
    return time.perf_counter() - start, tokens, text


def fastest(name: str, settings: dict[str, Ask], files: list[bytes]) -> tuple[str, Ask]:
    """The first file also warms each up."""
    times = {setting: min(timed(ask, file)[0] for file in files) for setting, ask in settings.items()}
    best = min(times, key=times.__getitem__)
    return f"{name} ({best})", settings[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("llama_server")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=2, help="photos that each setting is tried on first")
    arguments = parser.parse_args()
    files = [photo(seed) for seed in range(arguments.trials + arguments.rounds)]
    trials, files = files[: arguments.trials], files[arguments.trials :]

    with ExitStack() as servers:
        ours = servers.enter_context(serve(arguments.binary, MODEL))
        llamas = {
            f"flash attention {it}": servers.enter_context(llama_server(arguments.llama_server, "--flash-attn", it))
            for it in ("on", "off")
        }
        settings: dict[str, dict[str, Ask]] = {
            "Penstock": {"its defaults": partial(over_http, ours)},
            "llama.cpp": {setting: partial(over_http, server) for setting, server in llamas.items()},
            "transformers": {str(dtype): in_transformers(dtype) for dtype in (torch.bfloat16, torch.float32)},
        }
        rivals = dict(fastest(name, own, trials) for name, own in settings.items())
        rounds = [[timed(ask, file) for ask in rivals.values()] for file in files]

    print(f"one photo of {len(files[0]) / 1e6:.1f} MB on {CORES} cores, the median of {len(rounds)} rounds")
    for name, results in zip(rivals, zip(*rounds)):
        seconds, (_, tokens, text) = statistics.median(result[0] for result in results), results[0]
        print(f"{seconds:7.2f} s  {name}; {tokens} prompt tokens, and then {text!r}")
    ratios = sorted(min(peer[0] for peer in peers) / own[0] for own, *peers in rounds)
    print(f"Penstock is {statistics.median(ratios):.2f} times the faster peer ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
