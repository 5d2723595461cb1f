"""Records what transformers answers, for the integration tests to hold Penstock against.

    pip install torch transformers peft
    python integration-tests/record.py [NAME ...]

It rewrites `recorded/NAME.json`. A tiny model's weights are not kept: `weights` here and in `support/tiny.rs` make the
same ones from each tensor's name and shape.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import ADAPTERS, TINY, VOCABULARY

Json = dict[str, Any]

RECORDED = Path(__file__).parent / "recorded"
TOP = 20
# These also record every kind of search and filter.
THOROUGH = ("llama", "t5-gated")

STORY = (
    "The mill stood where the river narrowed, and for two hundred years its wheel had turned without a thought for "
    "the town. Then the engineers came, with their maps and their levels, and said that a pipe of steel would carry "
    "the water better than any wooden race. The miller listened, nodded, and asked who would feed the ducks."
)
TRANSLATE = "translate English to German: "
CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "Name three rivers. 🌊"}]

# name: (hub id, [(input, parameters)])
REAL: dict[str, tuple[str, list[tuple[str, Json]]]] = {
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [("Hello", {}), (STORY, {}), ("日本語で挨拶: こんにちは、", {}), ("1, 2, 3,", {"repetition_penalty": 1.6})],
    ),
    "distilgpt2": (
        "distilbert/distilgpt2",
        [(STORY, {}), ("The river", {"num_beams": 3, "no_repeat_ngram_size": 2})],
    ),
    "t5-small": (
        "t5-small",
        [(TRANSLATE + "The house is small.", {}), (TRANSLATE + STORY, {}), ("summarize: " + STORY, {"num_beams": 4})],
    ),
    "flan-t5-small": (
        "google/flan-t5-small",
        [("Is the sea salty? Answer yes or no.", {}), ("Summarize: " + STORY, {"min_new_tokens": 12})],
    ),
}

SEARCHES: list[Json] = [
    {"num_beams": beams, "length_penalty": penalty, "early_stopping": stopping}
    for beams in (2, 5)
    for penalty in (-0.5, 1.0, 2.0)
    for stopping in (True, False, "never")
] + [
    {"num_beams": beams} | extra
    for beams in (1, 3)
    for extra in [
        dict[str, Any](no_repeat_ngram_size=2, min_new_tokens=9),
        dict[str, Any](repetition_penalty=1.8, min_length=14),
        dict[str, Any](forced_bos_token_id=9, forced_eos_token_id=2, min_new_tokens=30),
    ]
]
FILTERS: list[Json] = [
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.6},
    {"min_p": 0.3},
    {"typical_p": 0.4},
    {"temperature": 1.7, "top_k": 15, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8, "repetition_penalty": 1.3},
]


def weights(name: str, shape: list[int]) -> torch.Tensor:
    """SplitMix64 from the name's CRC-32. A gain is around one, and a bias too small to drown out the input."""
    state = numpy.arange(1, numpy.prod(shape) + 1, dtype=numpy.uint64) * numpy.uint64(0x9E3779B97F4A7C15)
    state += numpy.uint64(zlib.crc32(name.encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> numpy.uint64(shift))) * numpy.uint64(factor)
    values = (state >> numpy.uint64(48)).astype(numpy.float32) / 65536 - 0.5
    is_gain = len(shape) == 1 and name.endswith("weight")
    return torch.tensor(values / (8 if name.endswith("bias") else 1) + is_gain).reshape(shape)


def kind_of(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load(model: str) -> Any:
    kind = kind_of(transformers.AutoConfig.from_pretrained(model))
    return kind.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def generate(network: Any, ids: list[int], parameters: Json) -> Json:
    """The tokens, with their logprobs unless beams chose them; of a draw, the distribution that it is from."""
    inputs = torch.tensor([ids])
    options = {"top_k": 0} | parameters if parameters.get("do_sample") else parameters
    output = network.generate(
        inputs, attention_mask=torch.ones_like(inputs), return_dict_in_generate=True, output_scores=True, **options
    )
    tokens = output.sequences[0, 1 if network.config.is_encoder_decoder else len(ids) :].tolist()
    rows = [scores[0].log_softmax(-1) for scores in output.scores]
    if parameters.get("do_sample"):
        top = rows[0].topk(TOP)
        kept = top.values.isfinite()
        return {"top": top.indices[kept].tolist(), "logprobs": [round(it, 5) for it in top.values[kept].tolist()]}
    if parameters.get("num_beams", 1) > 1:
        return {"tokens": tokens}
    return {"tokens": tokens, "logprobs": [round(row[token].item(), 5) for row, token in zip(rows, tokens)]}


def record_real(model: str, inputs: list[tuple[str, Json]]) -> Json:
    network, tokenizer = load(model), transformers.AutoTokenizer.from_pretrained(model)

    def answer(ids: list[int], parameters: Json) -> Json:
        result = generate(network, ids, parameters)
        text = tokenizer.decode(result["tokens"], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return {"parameters": parameters, "prompt": ids, "text": text} | result

    cases = [{"inputs": text} | answer(tokenizer.encode(text), {"max_new_tokens": 24} | it) for text, it in inputs]
    if not tokenizer.chat_template:
        return {"model": model, "cases": cases}
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    return {"model": model, "cases": cases, "chat": {"messages": CHAT} | answer(ids, {"max_new_tokens": 24})}


def fill(file: Path) -> dict[str, list[int]]:
    """Gives each float tensor of a safetensors file its made-up values, and returns their shapes."""
    saved = load_file(file)
    shapes = {name: list(tensor.shape) for name, tensor in saved.items() if tensor.is_floating_point()}
    save_file(saved | {name: weights(name, shape) for name, shape in shapes.items()}, file)
    return shapes


def save_tiny(name: str, folder: Path) -> Json:
    config = transformers.AutoConfig.for_model(**TINY[name])
    network = kind_of(config).from_config(config)
    # As in Marian's released models.
    network.generation_config.renormalize_logits = config.model_type == "marian" or None
    network.save_pretrained(folder)
    files = {name: json.loads((folder / f"{name}.json").read_text()) for name in ("config", "generation_config")}
    return files | {"shapes": fill(folder / "model.safetensors")}


def tiny_cases(network: Any, thorough: bool) -> list[Json]:
    def case(length: int, seed: int, parameters: Json) -> Json:
        ids = numpy.random.default_rng(seed).integers(4, VOCABULARY, length).tolist()
        parameters = {"max_new_tokens": 20} | parameters
        inputs = " ".join(f"t{token}" for token in ids)
        return {"inputs": inputs, "parameters": parameters} | generate(network, ids, parameters)

    # By rising length, since a dynamic rotary remembers the longest sequence that it has seen.
    cases = [case(3, 3, {"num_beams": 3, "no_repeat_ngram_size": 1, "min_new_tokens": 9})]
    cases += [case(length, length, {"min_new_tokens": 20}) for length in (1, 21, 150)]
    if thorough:
        cases += [case(1 + seed % 7, seed, search) for seed, search in enumerate(SEARCHES)]
        cases += [case(5, 0, {"do_sample": True, "max_new_tokens": 1} | it) for it in FILTERS]
    return cases


def record_tiny(name: str, scratch: Path) -> Json:
    return save_tiny(name, scratch) | {"cases": tiny_cases(load(str(scratch)), name in THOROUGH)}


def record_adapter(name: str, scratch: Path) -> Json:
    """The answers are those of the adapter as it was trained: not merged."""
    base, fields, added = ADAPTERS[name]
    save_tiny(base, scratch / "base")

    def resized() -> Any:
        network = load(str(scratch / "base"))
        if added:
            network.resize_token_embeddings(VOCABULARY + added)
        return network

    settings = (
        peft.TrainableTokensConfig(**fields)
        if "token_indices" in fields
        else peft.LoraConfig(r=3, lora_alpha=2, **fields)
    )
    adapted = peft.get_peft_model(resized(), settings)
    adapted.save_pretrained(scratch, save_embedding_layers=bool(added) and "modules_to_save" not in fields)
    config = json.loads((scratch / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    shapes = fill(scratch / "adapter_model.safetensors")
    network = peft.PeftModel.from_pretrained(resized(), scratch).eval().base_model.model
    return {"base": base, "adapter_config": config, "shapes": shapes, "cases": tiny_cases(network, False)}


def record_pickles(scratch: Path) -> None:
    """The tiny T5 in torch's two formats, with what real ones have: ties, views, masks, and a trainer's wrapping."""
    save_tiny("t5", scratch)
    state = load(str(scratch)).state_dict()
    state["encoder.mask"] = torch.ones(3, dtype=torch.bool)
    for name in [name for name in state if name.endswith(".wi.weight")]:
        state[name] = torch.cat([state[name].T] * 2)[len(state[name].T) :].T
    torch.save(state, RECORDED / "t5-zip.bin")
    torch.save({"step": 7, "state_dict": state}, RECORDED / "t5-old.bin", _use_new_zipfile_serialization=False)


def write(name: str, recording: Json) -> None:
    """A line for each field, and for each case."""

    def compact(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    cases = ",\n".join(f"    {compact(case)}" for case in recording.pop("cases"))
    fields = {"transformers": transformers.__version__} | recording
    lines = "".join(f'  "{key}": {compact(value)},\n' for key, value in fields.items())
    (RECORDED / f"{name}.json").write_text(f'{{\n{lines}  "cases": [\n{cases}\n  ]\n}}\n', encoding="utf-8")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or [*REAL, *TINY, *ADAPTERS, "pickles"]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            if name == "pickles":
                record_pickles(Path(scratch))
            elif name in REAL:
                write(name, record_real(*REAL[name]))
            else:
                write(name, (record_tiny if name in TINY else record_adapter)(name, Path(scratch)))


if __name__ == "__main__":
    main()
