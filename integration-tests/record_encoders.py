"""Records what transformers' pipeline and sentence-transformers answer for models that classify or embed.

    pip install torch transformers peft sentence-transformers
    python integration-tests/record_encoders.py [NAME ...]

It rewrites `recorded/NAME.json`, as `record.py` does. A tiny model's small files are kept as the libraries saved them.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy
import peft
import tokenizers
import torch
import transformers
from record import STORY, fill, write
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_models import BART, T5, VOCABULARY
from tiny_models import TINY as GENERATORS

Json = dict[str, Any]

POSITIONS = 40
SIZES: Json = dict(vocab_size=VOCABULARY, max_position_embeddings=POSITIONS)
BERT: Json = SIZES | dict(hidden_size=18, intermediate_size=29, num_hidden_layers=2, num_attention_heads=3)
DISTILBERT: Json = SIZES | dict(dim=18, hidden_dim=29, n_layers=2, n_heads=3)
LABELS: Json = dict(id2label={0: "calm", 1: "rough", 2: "dry"})
CLASSIFIER = transformers.AutoModelForSequenceClassification
# The tokenizer ends a text with t3.
ENDED: Json = dict(eos_token_id=3, pad_token_id=1, decoder_start_token_id=5)


def decoder(kind: Any, name: str, **fields: Any) -> tuple[Any, str, Json]:
    """The tiny generator called `name`, with another head."""
    config = GENERATORS[name] | dict(pad_token_id=None) | fields
    return kind, config.pop("model_type"), config


# name: (class, model type, the config's fields)
TINY: dict[str, tuple[Any, str, Json]] = {
    "bert": (transformers.AutoModel, "bert", BERT),
    "bert-classifier": (CLASSIFIER, "bert", BERT | LABELS),
    "bert-reranker": (CLASSIFIER, "bert", BERT | dict(num_labels=1)),
    "bert-pooled": (transformers.AutoModel, "bert", BERT),
    "distilbert-classifier": (CLASSIFIER, "distilbert", DISTILBERT | LABELS),
    "distilbert-masked": (transformers.AutoModelForMaskedLM, "distilbert", DISTILBERT),
    "roberta-classifier": (CLASSIFIER, "roberta", BERT | LABELS | dict(problem_type="multi_label_classification")),
    "xlm-roberta-masked": (transformers.AutoModelForMaskedLM, "xlm-roberta", BERT | dict(type_vocab_size=1)),
    "camembert-regressor": (CLASSIFIER, "camembert", BERT | dict(num_labels=2, problem_type="regression")),
    "mpnet-classifier": (CLASSIFIER, "mpnet", BERT | LABELS),
    "t5-encoder": (transformers.T5EncoderModel, "t5", T5),
    "mt5-encoder": (transformers.MT5EncoderModel, "mt5", T5),
    "bart-classifier": (CLASSIFIER, "bart", BART | ENDED | LABELS | dict(scale_embedding=True)),
    "bart-base": (transformers.AutoModelForSeq2SeqLM, "bart", BART | ENDED),
    "mbart-classifier": (CLASSIFIER, "mbart", BART | ENDED | LABELS),
    "t5-classifier": (CLASSIFIER, "t5", T5 | ENDED | LABELS),
    "t5-base": (transformers.AutoModelForSeq2SeqLM, "t5", T5 | ENDED),
    "mt5-reranker": (CLASSIFIER, "mt5", T5 | ENDED | dict(num_labels=1)),
    # Its pad token ends each text, and is passed over.
    "llama-classifier": decoder(CLASSIFIER, "llama-longrope", pad_token_id=3, **LABELS),
    "gpt2-classifier": decoder(CLASSIFIER, "gpt2", **LABELS),
    "gpt-neox-classifier": decoder(CLASSIFIER, "gpt-neox", **LABELS),
    "gemma3-classifier": decoder(CLASSIFIER, "gemma3", **LABELS),
    # Torch's grouped product takes only rows of whole 16 bytes.
    "mixtral-classifier": decoder(CLASSIFIER, "mixtral", intermediate_size=44, **LABELS),
    "qwen3-reranker": decoder(CLASSIFIER, "qwen3", pad_token_id=36, num_labels=1),
    "qwen3-base": decoder(transformers.AutoModelForCausalLM, "qwen3"),
    "qwen3-embedder": decoder(transformers.AutoModel, "qwen3"),
    "mistral-embedder": decoder(transformers.AutoModel, "mistral"),
}
# name: (base, LoraConfig's fields)
ADAPTERS: dict[str, tuple[str, Json]] = {
    "lora-bert-classifier": ("bert", dict(target_modules=["query", "dense"])),
    "lora-distilbert-classifier": ("distilbert-masked", dict(target_modules=["q_lin", "lin2"])),
    "lora-bart-classifier": ("bart-base", dict(target_modules=["v_proj"], modules_to_save=["classification_head"])),
    "lora-t5-classifier": ("t5-base", dict(target_modules=["q", "v"], modules_to_save=["classification_head"])),
    "lora-qwen3-classifier": ("qwen3-base", dict(target_modules=["q_proj", "up_proj"])),
}
REAL = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2"}
REAL_TEXTS = ["A pipe feeds the turbine.", "  Héllo, WORLD!\n日本語 🌊", "", STORY, STORY * 9]
# Of a real model's embeddings, only so many values are kept.
KEPT = 12


def text(length: int) -> str:
    return " ".join(f"t{token}" for token in numpy.random.default_rng(length).integers(4, VOCABULARY, length))


# RoBERTa gives its pad token, t1, no position.
TEXTS = [text(1), text(9), "t7 t1 T9 t1 t8", text(33)]


def save_tokenizer(folder: Path, model_type: str) -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{at}": at for at in range(VOCABULARY)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    # mBART has a language after its end token.
    single, pair = ("$A ] [", "$A $B ] [") if model_type == "mbart" else ("[ $A ]", "[ $A ] $B:1 ]:1")
    words.post_processor = tokenizers.processors.TemplateProcessing(single, pair, special_tokens=[("[", 2), ("]", 3)])
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (model_type == "bert")
    words.save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="TokenizersBackend", model_input_names=names, model_max_length=POSITIONS - 2)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | dict(pad_token="t36", sep_token="t3")))
    # Those two are added tokens, which would be matched inside other words.
    saved = json.loads((folder / "tokenizer.json").read_text())
    flags = dict(single_word=True, lstrip=False, rstrip=False, normalized=False, special=True)
    saved["added_tokens"] = [dict(id=token, content=f"t{token}") | flags for token in (3, 36)]
    (folder / "tokenizer.json").write_text(json.dumps(saved))


def add_modules(name: str, folder: Path) -> None:
    """Saves the encoder again, as sentence-transformers does."""
    if name == "bert-pooled":
        pooling = modules.Pooling(18, modules.Pooling.POOLING_MODES[::-1], include_prompt=False)
        later = [pooling, modules.Dense(108, 11), modules.Dropout(), modules.LayerNorm(11)]
        settings: Json = dict(prompts={"query": "t8 t9 ", "passage": "t5 "}, default_prompt_name="passage")
    elif name == "t5-encoder":
        dense = modules.Dense(20, 13, bias=False, activation_function=torch.nn.Identity())
        later, settings = [modules.Pooling(20, "cls"), dense, modules.Normalize()], dict(truncate_dim=12)
    elif name == "qwen3-embedder":
        later = [modules.Pooling(36, "lasttoken"), modules.Normalize()]
        settings = dict(prompts={"query": "t8 t9 ", "passage": ""}, default_prompt_name="passage")
    elif name == "mistral-embedder":
        later, settings = [modules.Pooling(36, "weightedmean")], {}
    else:
        return
    encoder = modules.Transformer(str(folder), max_seq_length=36 if name == "mistral-embedder" else 24)
    SentenceTransformer(modules=[encoder, *later], **settings).save(str(folder), create_model_card=False)


def save_tiny(name: str, folder: Path) -> Json:
    kind, model_type, fields = TINY[name]
    config = transformers.AutoConfig.for_model(model_type, **fields)
    (kind.from_config if hasattr(kind, "from_config") else kind)(config).save_pretrained(folder)
    save_tokenizer(folder, model_type)
    add_modules(name, folder)

    def named(pattern: str) -> list[tuple[str, Path]]:
        return [(str(file.relative_to(folder)), file) for file in sorted(folder.rglob(pattern))]

    modules_shapes = {path: fill(file) for path, file in named("*.safetensors")}
    files = {path: json.loads(file.read_text()) for path, file in named("*.json")}
    return {"files": files, "shapes": modules_shapes.pop("model.safetensors"), "modules": modules_shapes}


def rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda number: round(float(number), 6))


def classified(model: Any, tokenizer: Path) -> list[Json]:
    pipeline = transformers.pipeline("text-classification", model, tokenizer=str(tokenizer))

    def pair(first: int, second: int) -> Json:
        return {"text": text(first), "text_pair": text(second)}

    asked: list[tuple[Any, Json]] = [
        (TEXTS, {"top_k": None}),
        (TEXTS, {}),
        (TEXTS[1], {}),
        (TEXTS[1], {"top_k": 2, "function_to_apply": "none"}),
        (pair(5, 7), {}),
        ([text(70), pair(60, 4), pair(50, 51), pair(51, 50), pair(19, 300)], {"top_k": 1, "truncation": True}),
        (text(20), {"truncation": True, "max_length": 7, "function_to_apply": "sigmoid"}),
    ]
    return [{"inputs": it, "parameters": fields, "answer": rounded(pipeline(it, **fields))} for it, fields in asked]


def embedded(model: str, texts: list[str], kept: int | None = None) -> list[Json]:
    network = SentenceTransformer(model)
    asked: list[Json] = [{}, {"prompt_name": "query"}] if network.default_prompt_name else [{}]
    answers = [network.encode(texts, batch_size=1, **fields)[:, :kept].tolist() for fields in asked]
    return [{"inputs": texts, "parameters": it, "answer": rounded(answer)} for it, answer in zip(asked, answers)]


def reranked(model: str, query: str, documents: list[str]) -> Json:
    scores = CrossEncoder(model).predict([(query, document) for document in documents], batch_size=1)
    return {"query": query, "documents": documents, "scores": rounded(scores.tolist())}


def record_tiny(name: str, folder: Path) -> Json:
    saved = save_tiny(name, folder)
    if name.endswith("-base"):
        return saved | {"cases": []}
    if TINY[name][0] is not CLASSIFIER:
        cuts = "modules.json" in saved["files"]
        return saved | {"cases": embedded(str(folder), TEXTS + [text(200)] * cuts)}
    ranking = reranked(str(folder), text(6), [*TEXTS, text(90)]) if name.endswith("-reranker") else None
    return saved | {"ranking": ranking, "cases": classified(str(folder), folder)}


def record_adapter(name: str, folder: Path) -> Json:
    base, own = folder / "base", folder / "adapter"
    base_name, fields = ADAPTERS[name]
    save_tiny(base_name, base)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=3, lora_alpha=2, **fields)
    peft.get_peft_model(CLASSIFIER.from_pretrained(base, num_labels=4), settings).save_pretrained(own)
    config = json.loads((own / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    config["target_modules"].sort()
    shapes = fill(own / "adapter_model.safetensors")
    merged = peft.PeftModel.from_pretrained(CLASSIFIER.from_pretrained(base, num_labels=4), own).merge_and_unload()
    return {"base": base_name, "adapter_config": config, "shapes": shapes, "cases": classified(merged, base)}


def record_real(name: str) -> Json:
    if name == "minilm":
        return {"model": REAL[name], "cases": embedded(REAL[name], REAL_TEXTS, KEPT)}
    return {"model": REAL[name], "ranking": reranked(REAL[name], "What carries the water?", REAL_TEXTS), "cases": []}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or [*REAL, *TINY, *ADAPTERS]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            if name in REAL:
                write(name, record_real(name))
            else:
                write(name, (record_tiny if name in TINY else record_adapter)(name, Path(scratch)))


if __name__ == "__main__":
    main()
