"""Records what transformers answers to prompts with images, with each family's own processor.

    pip install torch torchvision transformers peft pillow
    python integration-tests/record_vision.py [NAME ...]

It rewrites `recorded/vision/NAME.json`. Neither weights nor images are kept: `record.py` says how the weights are made,
and `pixels` here and in `vision/mod.rs` make the same image from a seed and a size.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy
import peft
import tokenizers
import torch
import transformers as hf
from PIL import Image
from record import RECORDED, Json, fill, load, write
from safetensors.torch import load_file, save_file
from tiny_models import DELTA, GEMMA, GEMMA4_E, GROUPED, KEYS_ARE_VALUES, MINISTRAL, TINY, VOCABULARY, wrapped

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The tokens from this one on are those of images.
IMAGE = 30

VIT: Json = dict(hidden_size=24, intermediate_size=29, num_hidden_layers=3, num_attention_heads=3, patch_size=4)
QWEN_VIT: Json = dict(depth=3, hidden_size=24, intermediate_size=29, num_heads=3, patch_size=4, out_hidden_size=36)
QWEN3_VIT: Json = QWEN_VIT | dict(num_position_embeddings=25)
QWEN_IDS: Json = dict(image_token_id=30, video_token_id=31, vision_start_token_id=32, vision_end_token_id=33)
GEMMA3_IMAGE: Json = dict(mm_tokens_per_image=36, image_token_index=30, boi_token_index=31, eoi_token_index=32)
GEMMA4_VIT: Json = VIT | dict(head_dim=8, num_key_value_heads=3, pooling_kernel_size=2, position_embedding_size=80)
GEMMA4_IDS: Json = dict(image_token_id=30, boi_token_id=31, eoi_token_id=32, video_token_id=33, audio_token_id=34)
SHUFFLED: Json = dict(image_token_id=IMAGE, pad_token_id=0)

MODELS: dict[str, Json] = {
    "smolvlm": wrapped("smolvlm", GROUPED, VIT | dict(image_size=26), scale_factor=3, **SHUFFLED),
    "idefics3": wrapped("idefics3", GROUPED, VIT | dict(image_size=24), **SHUFFLED),
    "gemma3": wrapped(
        "gemma3",
        GEMMA | dict(num_hidden_layers=3, sliding_window_pattern=2, final_logit_softcapping=None),
        VIT | dict(image_size=48, vision_use_head=False),
        **GEMMA3_IMAGE,
    ),
    "qwen3-vl": wrapped(
        "qwen3_vl",
        TINY["qwen3-vl"]["text_config"] | dict(rope_parameters=dict(mrope_section=[3, 2, 1], rope_theta=100.0)),
        QWEN3_VIT | dict(deepstack_visual_indexes=[2, 0]),
        **QWEN_IDS,
    ),
    "qwen3-vl-moe": wrapped(
        "qwen3_vl_moe", TINY["qwen3-vl-moe"]["text_config"], QWEN3_VIT | dict(deepstack_visual_indexes=[1]), **QWEN_IDS
    ),
    "qwen3-5": wrapped("qwen3_5", DELTA, QWEN3_VIT, **QWEN_IDS),
    "qwen2-5-vl": wrapped(
        "qwen2_5_vl",
        GROUPED | dict(rope_parameters=dict(mrope_section=[1, 1, 1], rope_theta=100.0)),
        QWEN_VIT | dict(window_size=24, fullatt_block_indexes=[1]),
        **QWEN_IDS,
    ),
    "qwen2-vl": wrapped(
        "qwen2_vl",
        GROUPED | dict(rope_parameters=dict(mrope_section=[1, 1, 1], rope_theta=100.0)),
        dict(depth=3, embed_dim=24, mlp_ratio=3, num_heads=3, patch_size=4, hidden_size=36),
        **QWEN_IDS,
    ),
    "mistral3": wrapped("mistral3", MINISTRAL, VIT | dict(model_type="pixtral", image_size=64), image_token_index=30),
    "gemma4-clipped": wrapped("gemma4", GEMMA4_E, GEMMA4_VIT | dict(use_clipped_linears=True), **GEMMA4_IDS),
    "gemma4": wrapped(
        "gemma4",
        KEYS_ARE_VALUES | dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        GEMMA4_VIT | dict(standardize=True, num_key_value_heads=1),
        **GEMMA4_IDS,
    ),
}
# The published towers have heads of 72 or 80, patches of 14, and MLPs whose width is no multiple of 32.
MODELS["heads-of-72"] = wrapped(
    "gemma3",
    MODELS["gemma3"]["text_config"],
    dict(hidden_size=144, num_attention_heads=2, intermediate_size=4304, num_hidden_layers=1, patch_size=14)
    | dict(image_size=84, vision_use_head=False),
    **GEMMA3_IMAGE,
)
MODELS["heads-of-80"] = wrapped(
    "qwen2_5_vl",
    MODELS["qwen2-5-vl"]["text_config"],
    QWEN_VIT
    | dict(hidden_size=160, num_heads=2, intermediate_size=3420, depth=2, patch_size=14)
    | dict(window_size=28, fullatt_block_indexes=[1]),
    **QWEN_IDS,
)
# name: (base, LoraConfig's fields)
ADAPTERS: dict[str, tuple[str, Json]] = {
    "lora-qwen3-vl": ("qwen3-vl", dict(target_modules=["q_proj", "qkv", "linear_fc2"])),
    "lora-gemma3": ("gemma3", dict(target_modules=["v_proj", "fc1"], modules_to_save=["multi_modal_projector"])),
}

WORDS = " ".join(f"t{4 + at * at % 23}" for at in range(19))
# An image is written as its seed, width and height. Images of one size follow the same text, so that a cache which
# ignores the pixels shows.
PROMPTS: list[tuple[str, Json]] = [
    ("t5 t6 [1 40x24] t7 t8", {}),
    ("t5 t6 [2 40x24] t7 t8", {}),
    (f"{WORDS} [3 32x56] t9 [1 40x24] [4 16x16] {WORDS}", {}),
    ("t11 [5 56x40] t12", {"num_beams": 3, "no_repeat_ngram_size": 2}),
    ("t13 [6 24x24]", {}),
]


def pixels(seed: int, width: int, height: int) -> Any:
    y, x, channel = numpy.meshgrid(numpy.arange(height), numpy.arange(width), numpy.arange(3), indexing="ij")
    waves = (x * (seed + 2 * channel + 1) + y * (5 - channel) + x * y // (4 + seed) + 37 * seed) % 128
    return Image.fromarray((3 * abs(waves - 64) + 20 * channel).astype(numpy.uint8))


def tokenizer(**named: str) -> Any:
    words = [f"t{index}" for index in range(VOCABULARY)]
    words[IMAGE : IMAGE + len(named)] = named.values()
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "t0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="t0", extra_special_tokens=named)


def processor(config: Any) -> tuple[Any, str]:
    """The family's processor, and what its chat template writes for an image."""
    if config.model_type.startswith("qwen"):
        names = dict(image_token="<|image_pad|>", video_token="<|video_pad|>")
        words = tokenizer(**names, vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>")
        size = dict(shortest_edge=64, longest_edge=128 * 128)
        images = hf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, size=size)
        older = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}
        kind = older.get(config.model_type, hf.Qwen3VLProcessor)
        return kind(images, words, hf.Qwen3VLVideoProcessor()), "<|vision_start|><|image_pad|><|vision_end|>"
    if config.model_type == "gemma3":
        words = tokenizer(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>")
        images = hf.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), config.vision_config.image_size))
        return hf.Gemma3Processor(images, words, image_seq_length=36), "<start_of_image>"
    if config.model_type == "gemma4":
        names = dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>", video_token="<|video|>")
        words = tokenizer(**names, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
        pooling = config.vision_config.pooling_kernel_size
        images = hf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=pooling, max_soft_tokens=70)
        others = dict(feature_extractor=hf.Gemma4AudioFeatureExtractor(), video_processor=hf.Gemma4VideoProcessor())
        return hf.Gemma4Processor(image_processor=images, tokenizer=words, **others), "<|image|>"
    if config.model_type == "mistral3":
        words = tokenizer(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
        images = hf.PixtralImageProcessor(patch_size=4, size=dict(longest_edge=64))
        return hf.PixtralProcessor(images, words, patch_size=4, spatial_merge_size=2), "[IMG]"
    names = dict(image_token="<image>", fake_image_token="<fake_token_around_image>", global_image_token="<global-img>")
    words, side = tokenizer(**names, end_of_utterance_token="<end_of_utterance>"), config.vision_config.image_size
    sizes = dict(size=dict(longest_edge=2 * side), max_image_size=dict(longest_edge=side))
    rows = (side // 4 // config.scale_factor) ** 2
    return hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), words, image_seq_len=rows), "<image>"


def answer(network: Any, prepare: Any, mark: str, prompt: str, parameters: Json) -> Json:
    written = r"\[(\d+) (\d+)x(\d+)\]"
    images = [pixels(*map(int, found)) for found in re.findall(written, prompt)]
    inputs = prepare(text=[re.sub(written, mark, prompt)], images=[images], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    output = network.generate(**inputs, return_dict_in_generate=True, output_scores=True, **parameters)
    case = {"inputs": prompt, "parameters": parameters, "prompt_tokens": length}
    case["tokens"] = output.sequences[0, length:].tolist()
    if "num_beams" not in parameters:
        chosen = [scores[0].log_softmax(-1)[token].item() for scores, token in zip(output.scores, case["tokens"])]
        case["logprobs"] = [round(logprob, 5) for logprob in chosen]
    return case


def tiny_cases(network: Any, folder: Path) -> list[Json]:
    prepare, mark = processor(hf.AutoConfig.from_pretrained(folder))
    return [
        answer(network, prepare, mark, text, dict(max_new_tokens=12, min_new_tokens=12) | it) for text, it in PROMPTS
    ]


def set_bounds(file: Path) -> dict[str, float]:
    """Gives clipped projections bounds that often apply. Only in the last layer do q, k and v clamp differently."""
    saved, bounds = load_file(file), {}
    for name in (name for name in saved if name.endswith(("_min", "_max"))):
        is_shared = "input" in name and "layers.2" not in name
        size = (1.5 if "input" in name else 2.5) + (0 if is_shared else sum(name.encode()) % 8 / 8)
        bounds[name] = size if name.endswith("_max") else -size + 0.25
    save_file(saved | {name: torch.tensor(bound) for name, bound in bounds.items()}, file)
    return bounds


def save_tiny(name: str, folder: Path) -> Json:
    config = hf.AutoConfig.for_model(**MODELS[name])
    network = hf.AutoModelForImageTextToText.from_config(config)
    network.generation_config.suppress_tokens = list(range(IMAGE, VOCABULARY))
    network.save_pretrained(folder)
    processor(config)[0].save_pretrained(folder)
    files = {file.name: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    shapes = fill(folder / "model.safetensors")
    return {"files": files, "modules": {}, "shapes": shapes, "scalars": set_bounds(folder / "model.safetensors")}


def record_adapter(name: str, scratch: Path) -> Json:
    base, fields = ADAPTERS[name]
    save_tiny(base, scratch / "base")
    settings = peft.LoraConfig(r=3, lora_alpha=2, **fields)
    peft.get_peft_model(load(str(scratch / "base")), settings).save_pretrained(scratch)
    config = json.loads((scratch / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    config["target_modules"].sort()
    shapes = fill(scratch / "adapter_model.safetensors")
    network = peft.PeftModel.from_pretrained(load(str(scratch / "base")), scratch).eval().base_model.model
    cases = tiny_cases(network, scratch / "base")
    return {"base": f"vision/{base}", "adapter_config": config, "shapes": shapes, "cases": cases}


def record_real() -> Json:
    prompt = "<|im_start|>User:[1 640x160]What is in the picture?<end_of_utterance>\nAssistant:"
    case = answer(load(SMOLVLM), hf.AutoProcessor.from_pretrained(SMOLVLM), "<image>", prompt, {"max_new_tokens": 12})
    return {"model": SMOLVLM, "cases": [case]}


def main() -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    (RECORDED / "vision").mkdir(exist_ok=True)
    for name in sys.argv[1:] or [*MODELS, *ADAPTERS, "smolvlm-256m"]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            if name in MODELS:
                recording = save_tiny(name, scratch) | {"cases": tiny_cases(load(folder), scratch)}
            else:
                recording = record_adapter(name, scratch) if name in ADAPTERS else record_real()
            write(f"vision/{name}", recording)


if __name__ == "__main__":
    main()
