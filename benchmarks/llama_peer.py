"""llama.cpp in this process, through llama-cpp-python's bindings to its C API."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from shapes import CACHE, SHAPES, locate


def convert(model: str, out: Path) -> None:
    """Writes a Llama checkpoint as an F16 GGUF. It has no tokenizer, since the prompts are token ids."""
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit(f"{model} is not a Llama with plain RoPE, which is all that this script converts to GGUF")
    heads, kv_heads, layers = config["num_attention_heads"], config["num_key_value_heads"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        # ggml's RoPE rotates adjacent pairs, where transformers' rotates the two halves of a head.
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        values = tensor.float() if tensor.ndim == 1 else tensor.half()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_shape(shape: str) -> Path:
    """A shape's F16 GGUF, which llama.cpp's own converter writes if the cache lacks it."""
    out, unfinished = CACHE / f"{shape}.gguf", CACHE / f"{shape}.unfinished"
    if out.exists():
        return out
    source = os.environ.get("LLAMA_CPP", "")
    if not source or not Path(source, "convert_hf_to_gguf.py").exists():
        raise SystemExit(f"{shape} has no GGUF yet: set LLAMA_CPP to the folder of llama.cpp's convert_hf_to_gguf.py")
    command = [
        sys.executable,
        str(Path(__file__).with_name("llama_convert.py")),
        source,
        locate(shape),
        str(unfinished),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"llama.cpp cannot convert {shape}:\n{result.stderr}")
    return unfinished.rename(out)


def prepare(model: str, kinds: list[str], folder: Path) -> dict[str, Path]:
    """Writes a GGUF file of each kind, such as BF16 or Q8_0. A shape's files stay in the cache."""
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info()
    if b"AVX2 = 1" not in features and b"NEON = 1" not in features:
        raise SystemExit(
            "this llama.cpp has no vector instructions, so a ratio would mislead: build it with GGML_NATIVE"
        )
    if model in SHAPES:
        source = convert_shape(model)
    else:
        convert(model, source := folder / "F16.gguf")
    files = {kind: source if kind == "F16" else folder / f"{kind}.gguf" for kind in kinds}
    if model in SHAPES:
        files |= {kind: CACHE / f"{model}-{kind}.gguf" for kind in kinds if kind != "F16"}
    for kind in [kind for kind, file in files.items() if not file.exists()]:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        unfinished = files[kind].with_suffix(".unfinished")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(unfinished), options) != 0:
            raise SystemExit(f"llama.cpp cannot quantize {model} to {kind}")
        unfinished.rename(files[kind])
    return files


def seconds(
    file: Path, flash_attention: bool, threads: int, new_tokens: int, prompts: list[list[int]]
) -> tuple[float, float]:
    """The times of reading the prompts, and of decoding them greedily as one batch. Loading is not timed."""
    length = len(prompts[0])
    options = llama_cpp.llama_context_default_params()
    options.n_seq_max = len(prompts)
    # llama.cpp pads each sequence's KV cache to a multiple of 256.
    options.n_ctx = options.n_batch = len(prompts) * -(-(length + new_tokens) // 256) * 256
    options.n_threads = options.n_threads_batch = threads
    # The field has the shorter name in releases up to 0.3.16, which conda-forge has.
    setattr(options, "flash_attn" if hasattr(options, "flash_attn") else "flash_attn_type", int(flash_attention))
    model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
    context, batch = llama_cpp.llama_init_from_model(model, options), llama_cpp.llama_batch_init(options.n_batch, 0, 1)
    sampler = llama_cpp.llama_sampler_init_greedy()

    def step(inputs: list[list[int]], position: int) -> list[list[int]]:
        """Feeds each sequence its tokens from `position` on, and returns each sequence's next token."""
        last_rows, batch.n_tokens = [], 0
        for sequence, tokens in enumerate(inputs):
            for offset, token in enumerate(tokens):
                row = batch.n_tokens
                batch.token[row], batch.pos[row], batch.n_seq_id[row] = token, position + offset, 1
                batch.seq_id[row][0], batch.logits[row] = sequence, offset == len(tokens) - 1
                batch.n_tokens += 1
            last_rows.append(batch.n_tokens - 1)
        if status := llama_cpp.llama_decode(context, batch):
            raise SystemExit(f"llama_decode failed with status {status}")
        return [[llama_cpp.llama_sampler_sample(sampler, context, row)] for row in last_rows]

    # A warm-up step brings the weights into memory.
    step([[1, 2]] * len(prompts), 0)
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    start = time.perf_counter()
    inputs, read = step(prompts, 0), time.perf_counter()
    for position in range(length, length + new_tokens - 1):
        inputs = step(inputs, position)
    end = time.perf_counter()
    llama_cpp.llama_sampler_free(sampler)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return read - start, end - read
