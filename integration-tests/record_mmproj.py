"""Records what llama.cpp's converter makes of a tiny model of each family that reads images, as `record_gguf.py` does.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python integration-tests/record_mmproj.py [NAME ...]

It rewrites `recorded/mmproj/NAME.json`. The sizes that an `mmproj` file leaves out are those of the published models.
"""

import json
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import torch
import transformers as hf
from record import RECORDED, Json, load, write
from record_gguf import STEP, Tensors, convert, made_up
from record_vision import GEMMA4_IDS, IMAGE, QWEN_IDS, SHUFFLED, VIT, answer, processor
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, wrapped

TEXT: Json = dict(vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512, pad_token_id=0, eos_token_id=2)
ROPE: Json = dict(rope_parameters=dict(rope_type="default", mrope_section=[2, 1, 1], rope_theta=100.0))
GEMMA: Json = TEXT | dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"])
TOWER: Json = VIT | dict(hidden_size=32, num_attention_heads=4)
QWEN: Json = dict(depth=3, hidden_size=32, intermediate_size=29, num_heads=4, patch_size=4, out_hidden_size=32)

MODELS: dict[str, Json] = {
    "idefics3": wrapped(
        "idefics3", TEXT | dict(architectures=["VLlama3ForCausalLM"]), TOWER | dict(image_size=24), **SHUFFLED
    ),
    "gemma3": wrapped(
        "gemma3",
        TEXT | dict(sliding_window=24, query_pre_attn_scalar=8),
        TOWER | dict(image_size=48, vision_use_head=False),
        mm_tokens_per_image=36,
        image_token_index=IMAGE,
    ),
    "gemma4": wrapped(
        "gemma4",
        GEMMA | dict(global_head_dim=16, hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        TOWER
        | dict(head_dim=8, num_key_value_heads=4, position_embedding_size=160, standardize=True)
        | dict(use_clipped_linears=True),
        **GEMMA4_IDS,
    ),
    "mistral3": wrapped(
        "mistral3",
        TEXT | dict(model_type="mistral", sliding_window=None),
        TOWER | dict(model_type="pixtral", image_size=64, hidden_act="silu"),
        image_token_index=IMAGE,
    ),
    "qwen2-vl": wrapped(
        "qwen2_vl",
        TEXT | ROPE,
        dict(depth=3, embed_dim=32, mlp_ratio=2, num_heads=4, patch_size=4, hidden_size=32),
        **QWEN_IDS,
    ),
    "qwen2-5-vl": wrapped("qwen2_5_vl", TEXT | ROPE, QWEN | dict(fullatt_block_indexes=[1]), **QWEN_IDS),
    "qwen3-vl": wrapped(
        "qwen3_vl", TEXT | ROPE, QWEN | dict(num_position_embeddings=25, deepstack_visual_indexes=[1]), **QWEN_IDS
    ),
}
# What --mm-processor-kwargs sets, in place of the published processor's limits.
LIMITS: dict[str, Json] = {"gemma4": dict(max_soft_tokens=70)} | {
    name: dict(min_pixels=64, max_pixels=128 * 128) for name in ("qwen2-vl", "qwen2-5-vl", "qwen3-vl")
}


def convert_tower(folder: Path) -> tuple[Json, Tensors]:
    hparams, mmproj = json.loads((folder / "config.json").read_text()), conversion.ModelType.MMPROJ
    kind = conversion.get_model_class(conversion.get_model_architecture(hparams, mmproj), mmproj=True)
    kind(folder, gguf.LlamaFileType.ALL_F32, folder / "mmproj.gguf", eager=True, hparams=hparams).write()
    file = gguf.GGUFReader(folder / "mmproj.gguf")
    wanted = ("clip.", "general.architecture", "general.type")
    metadata = {key: it.contents() for key, it in file.fields.items() if key.startswith(wanted)}
    return metadata, {it.name: torch.tensor(it.data) for it in file.tensors}


def bound_or_weights(name: str, shape: list[int]) -> torch.Tensor:
    """As in `vision/mmproj.rs`."""
    return {"_min": torch.tensor([-1.5]), "_max": torch.tensor([2.0])}.get(name[-4:], made_up(name, shape))


def record(name: str, folder: Path) -> Json:
    config = hf.AutoConfig.for_model(**MODELS[name])
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    prepare, mark = processor(config)
    # Published processors of Gemma 3 have this here too, and the converter reads it only here.
    prepare.image_processor.image_seq_length = 36
    prepare.save_pretrained(folder)

    saved = load_file(folder / "model.safetensors")
    if name == "gemma3":
        # The converter knows the names that transformers 4 saved.
        saved = {key.replace("vision_tower.", "vision_tower.vision_model."): it for key, it in saved.items()}
    sizes = {key: it.numel() for key, it in saved.items()}
    values = torch.arange(sum(sizes.values())) * STEP

    def save() -> None:
        parts = zip(sizes, values.split(list(sizes.values())))
        save_file({key: part.reshape(saved[key].shape).clone() for key, part in parts}, folder / "model.safetensors")

    save()
    hparams = hf.AutoConfig.from_pretrained(folder).to_dict()
    # The converter reads some fields under the names that published configs have.
    hparams["text_config"] |= MODELS[name]["text_config"]
    files = {"model": convert(folder, hparams, {}), "mmproj": convert_tower(folder)}
    if name == "gemma3":
        # The converter always rounds this one to float16, which loses its place. It is saved as it was.
        files["mmproj"][1]["mm.input_projection.weight"] = next(
            it for key, it in load_file(folder / "model.safetensors").items() if "input_projection" in key
        )
    files["mmproj"][1].pop("v.token_embd.img_break", None)
    recording: Json = {}
    for file, (metadata, tensors) in files.items():
        factors = {key: tensors.pop(key).tolist() for key in list(tensors) if key.startswith("rope_")}
        for key, tensor in tensors.items():
            shift = float(tensor.min() >= 1)
            values[((tensor - shift) / STEP).round().long()] = bound_or_weights(key, list(tensor.shape)) - shift
        shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
        recording[file] = {"metadata": metadata, "factors": factors, "shapes": shapes}
    save()

    network, parameters = load(str(folder)), dict(max_new_tokens=6, min_new_tokens=6)
    case = answer(network, prepare, mark, "t5 t6 [1 120x24] t7 t8", parameters)
    words = prepare.tokenizer.convert_ids_to_tokens(list(range(VOCABULARY)))
    return recording | {"words": words, "limits": LIMITS.get(name, {}), "cases": [case]}


def main() -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    (RECORDED / "mmproj").mkdir(exist_ok=True)
    for name in sys.argv[1:] or MODELS:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            write(f"mmproj/{name}", record(name, Path(scratch)))


if __name__ == "__main__":
    main()
