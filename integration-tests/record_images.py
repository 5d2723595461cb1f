"""Records what Pillow decodes from small files of many kinds, and what transformers' processors make of many sizes.

Run it with a Python that has transformers, torchvision and Pillow. It rewrites recorded/images.json.
"""

import base64
import io
import json
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers as hf
from PIL import Image, ImageOps

SIZES = [(1, 1), (7, 5), (32, 32), (48, 16), (40, 24), (70, 45), (45, 70), (97, 96), (333, 250), (250, 333), (640, 9)]
SIZES += [(11, 500), (1000, 750)]
NAMED = {"image_token": "<i>", "boi_token": "<b>", "eoi_token": "</b>", "boa_token": "<a>", "eoa_token": "</a>"}
UNNAMED = ["<image>", "<|image_pad|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]


def pattern(width: int, height: int) -> Image.Image:
    """The same as `pattern` in the tests. Its hard edges make a filter overshoot."""
    y, x, channel = np.ogrid[:height, :width, :3]
    return Image.fromarray(((x * x + 7 * y + x * y // 3 + 90 * channel) % 256).astype(np.uint8))


def words(**named: str) -> Any:
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    vocabulary.add_special_tokens(UNNAMED)
    return hf.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="?", **named)


def processors() -> dict[str, tuple[str, Any, dict[str, Any]]]:
    """Each has a `model_type`, a processor and the arguments that it is called with."""

    def idefics3(**settings: Any) -> Any:
        usual = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
        return hf.Idefics3Processor(hf.Idefics3ImageProcessor(**usual | settings), words(), image_seq_len=4)

    def gemma3(**settings: Any) -> Any:
        pixels = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}, **settings)
        return hf.Gemma3Processor(pixels, words(**NAMED), image_seq_length=4)

    def gemma4(**settings: Any) -> Any:
        others = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor()
        return hf.Gemma4Processor(others[0], hf.Gemma4ImageProcessor(**settings), words(**NAMED), others[1])

    def qwen3(**settings: Any) -> Any:
        return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**settings), words(), hf.Qwen3VLVideoProcessor())

    def pixtral(patch: int, merge: int, **settings: Any) -> Any:
        pixels = hf.PixtralImageProcessor(**settings)
        return hf.PixtralProcessor(pixels, words(), patch_size=patch, spatial_merge_size=merge)

    qwen2_5 = hf.Qwen2_5_VLProcessor(hf.Qwen2VLImageProcessor(), words(), hf.Qwen2VLVideoProcessor())
    small = {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 9216}}
    scan = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}
    return {
        "idefics3": ("idefics3", idefics3(), {}),
        "idefics3, an odd edge": ("idefics3", idefics3(size={"longest_edge": 75}, resample=3), {}),
        "idefics3, one tile": ("idefics3", idefics3(size={"longest_edge": 32}), {}),
        "idefics3, not split": ("smolvlm", idefics3(do_image_splitting=False, image_mean=[0.1, 0.2, 0.3]), {}),
        "idefics3, not resized": ("smolvlm", idefics3(do_resize=False, max_image_size={"longest_edge": 200}), {}),
        "gemma3": ("gemma3", gemma3(), {}),
        "gemma3, pan and scan only saved": ("gemma3", gemma3(**scan), {}),
        "gemma3, pan and scan": ("gemma3", gemma3(), scan),
        "gemma4": ("gemma4", gemma4(), {}),
        "gemma4, small": ("gemma4", gemma4(patch_size=8, pooling_kernel_size=2, max_soft_tokens=70), {}),
        "qwen2_5_vl": ("qwen2_5_vl", qwen2_5, {}),
        "qwen3_vl": ("qwen3_vl", qwen3(**small, image_mean=0.5, image_std=0.5), {}),
        "qwen3_5, other bounds": ("qwen3_5", qwen3(**small), {"min_pixels": 256, "max_pixels": 4000}),
        "mistral3": ("mistral3", pixtral(14, 2, size={"longest_edge": 154}), {}),
        "mistral3, not merged": ("mistral3", pixtral(16, 1, do_normalize=False), {}),
    }


def tiles(processor: Any, inputs: Any) -> list[Any]:
    """The tiles as rows of pixels, out of the patches that a model takes."""
    values, pixels = inputs["pixel_values"], processor.image_processor
    if "image_grid_thw" in inputs:
        (_, rows, columns), patch, merge = inputs["image_grid_thw"][0], pixels.patch_size, pixels.merge_size
        cells = values.reshape(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)[:, :, :, :, :, 0]
        return [cells.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]
    if "image_position_ids" in inputs:
        (columns, rows), patch = inputs["image_position_ids"][0].amax(0) + 1, pixels.patch_size
        cells = values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        return [cells.permute(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)]
    return list(values.reshape(-1, *values.shape[-3:]).permute(0, 2, 3, 1))


def answer(processor: Any, size: tuple[int, int], arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"text": processor.image_token, "images": [pattern(*size)], "return_tensors": "pt"} | arguments
    inputs = processor(**call, do_rescale=False, do_normalize=False, return_text_replacement_offsets=True)
    cut = [tile.numpy().astype(np.uint8) for tile in tiles(processor, inputs)]
    text = inputs["text_replacement_offsets"][0][0]["replacement"]
    return {
        "size": size,
        "text": zlib.crc32(text.encode()),
        "tiles": [len(cut), cut[0].shape[1], cut[0].shape[0]],
        "pixels": zlib.crc32(b"".join(tile.tobytes() for tile in cut)),
    }


def processor_case(name: str, model_type: str, processor: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        saved = json.loads((Path(folder) / "processor_config.json").read_text())
    colour = processor(
        text=processor.image_token, images=[Image.new("RGB", (9, 9), (10, 99, 250))], return_tensors="pt"
    )
    return {
        "name": name,
        "model_type": model_type,
        "saved": {key: value for key, value in saved.items() if not re.match("video|feature", key)},
        "named_tokens": {key: value for key, value in processor.tokenizer.special_tokens_map.items() if key in NAMED},
        "overrides": arguments,
        "placeholder": processor.image_token,
        "normalized": tiles(processor, colour)[0][0, 0].tolist(),
        "answers": [answer(processor, size, arguments) for size in SIZES],
    }


def files() -> dict[str, bytes]:
    def save(image: Image.Image, kind: str, **settings: Any) -> bytes:
        image.save(file := io.BytesIO(), kind, **settings)
        return file.getvalue()

    def turned(orientation: int) -> Image.Exif:
        exif = Image.Exif()
        exif[0x0112] = orientation
        return exif

    y, x = np.mgrid[:10, :18]
    photo = Image.fromarray(np.dstack([40 + 9 * x, 30 + 14 * y, 220 - 5 * x - 6 * y]).astype(np.uint8))
    clear = photo.copy()
    clear.putalpha(Image.fromarray((x * 15).astype(np.uint8)))
    frames = {"save_all": True, "append_images": [ImageOps.invert(photo)]}
    exact = {f"PNG, {mode}": save(photo.convert(mode), "PNG") for mode in ("RGB", "L", "1", "P")}
    exact |= {f"PNG, turned {it}": save(photo, "PNG", exif=turned(it)) for it in range(2, 9)}
    return exact | {
        "PNG, RGBA": save(clear, "PNG"),
        "PNG, grey with alpha": save(clear.convert("LA"), "PNG"),
        "PNG, palette with alpha": save(clear.quantize(16), "PNG"),
        "PNG, one clear colour": save(photo, "PNG", transparency=(40, 30, 220)),
        "PNG, 16 bits": save(Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257), "PNG"),
        "PNG, animated": save(photo, "PNG", **frames),
        "GIF": save(photo.quantize(16), "GIF"),
        "GIF, clear": save(photo.quantize(16), "GIF", transparency=3),
        "GIF, animated": save(photo, "GIF", **frames),
        "WebP, lossless": save(clear, "WEBP", lossless=True),
        "WebP, lossy": save(photo, "WEBP"),
        "WebP, lossy with alpha": save(clear, "WEBP"),
        "WebP, turned": save(photo, "WEBP", lossless=True, exif=turned(8)),
        "WebP, animated": save(photo, "WEBP", lossless=True, **frames),
        "JPEG": save(photo, "JPEG"),
        "JPEG, full chroma": save(photo, "JPEG", subsampling=0, quality=95),
        "JPEG, progressive": save(photo, "JPEG", progressive=True),
        "JPEG, grey": save(photo.convert("L"), "JPEG"),
        "JPEG, CMYK": save(Image.merge("CMYK", [*photo.split(), Image.fromarray((y * 9).astype(np.uint8))]), "JPEG"),
        "JPEG, RGB": save(photo, "JPEG", keep_rgb=True),
        "JPEG, turned": save(photo, "JPEG", exif=turned(6)),
        "JPEG, with a second picture": save(photo, "MPO", **frames),
        "JPEG, with a film after it": save(photo, "JPEG") + b"\0\0\0\x18ftypmp42\xff\xda" * 9,
    }


def file_case(name: str, file: bytes) -> dict[str, Any]:
    image: Image.Image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        # Pillow would clip it to white.
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    rgb = hf.image_transforms.convert_to_rgb(image, return_numpy=True)
    encoded = [base64.b64encode(data).decode() for data in (file, rgb.tobytes())]
    return {"name": name, "size": image.size, "file": encoded[0], "rgb": encoded[1]}


if __name__ == "__main__":
    whole = {
        "transformers": hf.__version__,
        "files": [file_case(*case) for case in files().items()],
        "processors": [processor_case(name, *case) for name, case in processors().items()],
    }
    text = json.dumps(whole, separators=(",", ":")).replace('{"name":', '\n{"name":') + "\n"
    (Path(__file__).resolve().parent / "recorded" / "images.json").write_text(text, encoding="utf-8")
