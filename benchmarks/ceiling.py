"""The roofline: the least time of a workload, if each matmul and each attention took only the longer of its arithmetic
at the peak rate and its bytes at the memory's bandwidth, in batches that are always full."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapes import locate
from workloads import Decoder, EncoderDecoder, Workload

# With their scales. The 16-bit models are in bfloat16, which is held in 12 bits.
WEIGHT_BYTES = {"float32": 4, "16-bit": 1.5 + 1 / 64, "int8": 1 + 1 / 32, "int4": 0.5 + 1 / 32}
# These float32 weights are held in 16 bits, since that changes none.
EXACT_IN_16_BITS = {"facebook/bart-large-cnn"}


@dataclass
class Roofline:
    bandwidth: float
    matmul_rate: float
    attention_rate: float
    layer_bytes: float
    head_bytes: float
    kv_bytes: int

    def matmul(self, rows: float, weights: int, read: float = 1, is_head: bool = False) -> float:
        """Each row is multiplied by so many `weights`, and the step reads `read` times as many."""
        size = read * weights * (self.head_bytes if is_head else self.layer_bytes)
        return max(2 * rows * weights / self.matmul_rate, size / self.bandwidth)

    def attention(self, pairs: float, width: int, keys: float, kv_width: int) -> float:
        """For so many `pairs` of a query and a key. Both widths are summed over the layers."""
        return max(4 * pairs * width / self.attention_rate, 2 * keys * kv_width * self.kv_bytes / self.bandwidth)


def measure(model: str, weights: str) -> Roofline:
    """The kernels' benchmark prints the peaks first, and then runs no kernel, as none has this name."""
    command = "cargo bench --quiet -p penstock-kernels --bench kernels -- peaks".split()
    line = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = re.search(r"([0-9.]+) GB/s; GOP/s: float32 (\d+), 16-bit (\d+), int8 (\d+)", line)
    if not found:
        raise SystemExit(f"the kernels' benchmark gave no peaks: {line}")
    bandwidth, floats, shorts, integers = (float(peak) * 1e9 for peak in found.groups())
    if weights == "float32":
        size = 2 if model in EXACT_IN_16_BITS else WEIGHT_BYTES[weights]
        return Roofline(bandwidth, floats, floats, size, size, 4)
    size, rate = WEIGHT_BYTES[weights], shorts if weights == "16-bit" else integers
    return Roofline(bandwidth, rate, shorts, size, max(size, WEIGHT_BYTES["int8"]), 2)


def tokens_per_second(workload: Workload, weights: str, prompts: list[Any], counted: int) -> float:
    """The ceiling of a round in which so many tokens `counted`."""
    from transformers import AutoConfig

    roofline, config = measure(workload.model, weights), AutoConfig.from_pretrained(locate(workload.model))
    if isinstance(workload, Decoder):
        return counted / decoder_seconds(roofline, config, workload)
    return counted / encoder_decoder_seconds(roofline, config, workload, prompts, counted)


def decoder_seconds(roofline: Roofline, config: Any, workload: Decoder) -> float:
    """For a Llama or a Mixtral."""
    layers, hidden, streams = config.num_hidden_layers, config.hidden_size, workload.streams
    width = layers * hidden
    kv_width = width * config.num_key_value_heads // config.num_attention_heads
    experts, chosen = getattr(config, "num_local_experts", 1), getattr(config, "num_experts_per_tok", 1)

    def step(rows: int, keys: int) -> float:
        # Routing is taken to be even.
        experts_read = experts * (1 - (1 - chosen / experts) ** (streams * rows))
        return (
            roofline.matmul(streams * rows, 2 * hidden * (width + kv_width))
            + roofline.matmul(streams * rows, 3 * chosen * width * config.intermediate_size, experts_read / chosen)
            + roofline.matmul(streams, hidden * config.vocab_size, is_head=True)
            + roofline.attention(streams * rows * (keys - (rows - 1) / 2), width, streams * keys, kv_width)
        )

    length = workload.prompt_tokens
    decode = sum(step(1, length + written) for written in range(1, workload.new_tokens))
    return decode if workload.decode_only else step(length, length) + decode


def encoder_decoder_seconds(
    roofline: Roofline, config: Any, workload: EncoderDecoder, prompts: list[Any], written: int
) -> float:
    """For a T5 or a BART whose two sides are equally deep, as if all texts had the mean length."""
    from transformers import AutoTokenizer

    source = sum(map(len, AutoTokenizer.from_pretrained(workload.model)(prompts)["input_ids"])) / len(prompts)
    hidden, streams, reply = config.hidden_size, workload.streams, written / len(prompts)
    width, rows = config.num_hidden_layers * hidden, streams * workload.decoding["beam_size"]
    inner = config.decoder_ffn_dim if config.model_type == "bart" else config.d_ff
    # The encoder's side includes the keys and values of cross-attention, and the decoder's its queries and outputs.
    side = width * (6 * hidden + (3 if getattr(config, "is_gated_act", False) else 2) * inner)
    encode = roofline.matmul(streams * source, side) + roofline.attention(streams * source**2, width, 0, width)
    step = (
        roofline.matmul(rows, side)
        + roofline.matmul(rows, hidden * config.vocab_size, is_head=True)
        + roofline.attention(rows * (source + reply / 2), width, streams * (source + reply / 2), width)
    )
    return len(prompts) / streams * (encode + reply * step)
