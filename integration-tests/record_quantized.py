"""Has each format's own package pack one matrix, and records the tensors with what that package dequantizes them to.

Run it with a Python that has transformers, compressed-tensors, bitsandbytes, auto-gptq and autoawq. It rewrites
recorded/quantized.safetensors. A case's tensors are `CASE/NAME`, `CASE/sums` has the dequantized matrix times `ramp`,
and the metadata has its `quantization_config`.
"""

import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file

# A config, a module's tensors, and the weight that they stand for.
Case = tuple[dict[str, Any], dict[str, torch.Tensor], torch.Tensor]

ROWS, COLUMNS = 32, 192
torch.manual_seed(0)
torch.set_grad_enabled(False)
WEIGHT = torch.randn(ROWS, COLUMNS) * (0.5 + torch.rand(ROWS, 1)) * (0.5 + torch.rand(COLUMNS))


def submodule(name: str) -> Any:
    """Skips the `__init__` of the package, which needs a GPU or an old transformers."""
    package = name.split(".")[0]
    spec = importlib.util.find_spec(package)
    assert spec, f"{package} is not installed"
    sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def rounded(bits: int, groups: torch.Tensor) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A layer with the weight on an asymmetric grid, and the scales and zero points of each row's groups."""
    members = [WEIGHT[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = torch.stack([it.amin(1) for it in members], 1), torch.stack([it.amax(1) for it in members], 1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    codes = (WEIGHT / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    layer.weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def gptq(bits: int, size: int, act_order: bool) -> Case:
    groups = (torch.randperm(COLUMNS) if act_order else torch.arange(COLUMNS)) // (COLUMNS if size < 0 else size)
    layer, scales, zeros = rounded(bits, groups)
    packed = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, size, COLUMNS, ROWS, False)
    packed.pack(layer, scales, zeros, groups.int())
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": act_order, "sym": False}
    return config, packed.state_dict(), layer.weight


def awq() -> Case:
    layer, scales, zeros = rounded(4, torch.arange(COLUMNS) // 64)
    packed = submodule("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(layer, 4, 64, False, scales.T, zeros.T)
    weight = submodule("awq.utils.packing_utils").dequantize_gemm(packed.qweight, packed.qzeros, scales.T, 4, 64)
    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, packed.state_dict(), weight.T


def compressed(form: str, grid: tuple[int, int], **weights: Any) -> Case:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = QuantizationArgs(**weights)
    scheme, tensors = QuantizationScheme(targets=["Linear"], weights=arguments), {"weight": WEIGHT}
    blocks = WEIGHT.view(grid[0], ROWS // grid[0], grid[1], -1)
    outer = generate_gparam(WEIGHT.min(), WEIGHT.max()) if weights["strategy"] == "tensor_group" else None
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, outer)
    tensors |= {"weight_scale": scales, "weight_zero_point": zeros}
    tensors |= {} if outer is None else {"weight_global_scale": outer}
    compressor = BaseCompressor.get_value_from_registry(form)
    tensors = compressor.compress(tensors, scheme)
    group = {"targets": ["Linear"], "weights": json.loads(arguments.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}
    return config, tensors, compressor.decompress(tensors, scheme)["weight"]


def four_bits(kind: str, nested: bool, size: int, storage: torch.dtype) -> Case:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(WEIGHT, None, None, size, nested, kind, storage)
    tensors = {"weight": codes} | {f"weight.{name}": it for name, it in state.as_dict(packed=True).items()}
    return {"quant_method": "bitsandbytes", "load_in_4bit": True}, tensors, dequantize_4bit(codes, state)


def eight_bits() -> Case:
    from bitsandbytes.functional import int8_vectorwise_dequant
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(COLUMNS, ROWS, bias=False, has_fp16_weights=False)
    layer.weight.data.copy_(WEIGHT)
    tensors = layer.to("cpu").state_dict()
    return {"load_in_8bit": True}, tensors, int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])


def fp8(block: tuple[int, int] | None, scale_format: str) -> Case:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_format}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config))
    tensors = {name[2:]: it for name, it in Fp8Quantize(quantizer).convert({"m.weight": WEIGHT}).items()}
    return config, tensors, Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)


def integers(bits: int, symmetric: bool, form: str = "pack-quantized") -> Case:
    return compressed(form, (ROWS, 3), num_bits=bits, symmetric=symmetric, strategy="group", group_size=64)


floats = partial(compressed, type="float")
CASES: dict[str, Callable[[], Case]] = {
    "gptq-2": partial(gptq, 2, 32, False),
    "gptq-3-act-order": partial(gptq, 3, 64, True),
    "gptq-4-short-group": partial(gptq, 4, 128, True),
    "gptq-8-channel": partial(gptq, 8, -1, False),
    "awq": awq,
    "packed-3": partial(integers, 3, False),
    "packed-4": partial(integers, 4, True),
    "packed-4-asymmetric": partial(integers, 4, False),
    "packed-7": partial(integers, 7, False),
    "packed-8-asymmetric": partial(integers, 8, False),
    "int8-asymmetric": partial(integers, 8, False, "int-quantized"),
    "int8-channel": partial(compressed, "int-quantized", (ROWS, 1), strategy="channel"),
    "fp8-tensor": partial(floats, "float-quantized", (1, 1), strategy="tensor"),
    "fp8-block": partial(floats, "float-quantized", (2, 3), strategy="block", block_structure=[16, 64]),
    "mxfp8": partial(floats, "mxfp8-quantized", (ROWS, 6), strategy="group", group_size=32, scale_dtype=torch.uint8),
    "mxfp4": partial(
        floats, "mxfp4-pack-quantized", (ROWS, 6), num_bits=4, strategy="group", group_size=32, scale_dtype=torch.uint8
    ),
    "nvfp4": partial(floats, "nvfp4-pack-quantized", (ROWS, 12), num_bits=4, strategy="tensor_group", group_size=16),
    "nf4-nested": partial(four_bits, "nf4", True, 64, torch.uint8),
    "fp4-across-rows": partial(four_bits, "fp4", False, 128, torch.bfloat16),
    "bitsandbytes-int8": eight_bits,
    "finegrained-tensor": partial(fp8, None, "float"),
    "finegrained-powers": partial(fp8, (16, 32), "ue8m0"),
}

recorded, configs = {"ramp": torch.linspace(-1, 2, COLUMNS)}, {}
for case, make in CASES.items():
    settings, saved, dequantized = make()
    configs[case] = json.dumps(settings)
    recorded |= {f"{case}/{name}": it.clone(memory_format=torch.contiguous_format) for name, it in saved.items()}
    recorded[f"{case}/sums"] = dequantized.float() @ recorded["ramp"]
save_file(recorded, Path(__file__).parent / "recorded/quantized.safetensors", configs)
