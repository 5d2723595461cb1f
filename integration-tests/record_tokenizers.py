"""Trains tiny tokenizers, saves them in each older form, and records what transformers makes of them.

Run it with a Python that has transformers, sentencepiece and protobuf. It rewrites recorded/tokenizers.json.
"""

import base64
import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers

# A JSON object, or the name of one of the contents that several cases share.
Files = dict[str, Any]

CORPUS = [
    "The water runs down the penstock, and the turbine turns. It's 1987; they've waited 12 years!",
    "Hello world, hello there: what is the weather in the mountains? <b>Cold</b> and_clear.",
    "Le café est très naïf, déjà vu à Zürich. Größe, Straße, año. Việt",
    "日本語の文章を読む。水は山から流れる。 Привет, мир!",
    "def turn(wheel):    return wheel  +  1",
]
TEXTS = [
    "Hello world, the turbine turns.",
    "It's 1987; THEY'VE waited 1234 years !",
    "Café nai\u0308f, de\u0301jà vu: Vie\u0323\u0302t",
    "日本語の水、未知 Привет",
    "the 🐧🐧 and 👩\u200d🔬 Ω",
    "  the   water \u00a0runs  ",
    "one\ntwo\n\n\tthe\r\nend\n",
    "ﬁne Ａ\u200b\x01",
    "<s>the</s> water <unk> <pad>runs <mask> down",
    "<|endoftext|>the <bos> [SEP] [MASK]<extra_id_0> and <extra_id_1> <mask_1>",
    "<turn>the <tool> water<tool>runs <new> now <end> there",
    ">>fra<< the de_DE water __de__ deu_Latn",
    " ",
    "I do n't , it 's the ' water ' . They 've 12  3 \n",
]
# The source and the result of each normalization rule, as code points.
RULES = "9\t20\nA\t20\nD\t20\nA0\t20\n200B\t20\n1\t\nFB01\t66 69\nFF21\t41\n65 301\tE9\n69 308\tEF\n65 323 302\t1EC7\n"
CHAT = [("system", " Be brief. "), ("user", 'Où est "l\'eau" <b>🐧</b>?'), ("assistant", "Ici."), ("user", "a, b,  c")]
TURNS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATES = {
    "generation": "{% for m in messages %}\n {%- generation -%}\n {{ m.content }}\n  {% endgeneration %}\n{% endfor %}",
    "line ends": "a\r\n{% if true %}\r\nb\r\n{% endif %}\r\nc\r\n",
    "tokens": "{{ bos_token }}|{{ unk_token }}|{{ image_token }}|{{ marker }}|{{ sep_token }}|{{ add_bos_token }}",
    "tojson": "{{ messages | tojson }}{{ messages[1] | tojson(indent=2) }}{{ messages[1] | tojson(ensure_ascii=true) }}"
    "{% set v = {'b': [1, 2.0, 0.00001, 1e20, none, true], 'a': {}, 'c': [], 'd': '\\n'} %}{{ v | tojson(indent=0) }}"
    "{{ v | tojson(separators=(',', ':'), sort_keys=true) }}{{ {1: 2} | tojson }}{{ 'é' | tojson(true) }}",
    "methods": "{% set s = messages[1].content %}{{ s.find('est') }} {{ s.rfind('b') }} {{ s.index('e', 4) }} "
    "{{ s.find('z') }} {{ s.removeprefix('Où').removesuffix('?') }} {{ s.partition(' ')[2] }} "
    "{{ s.rpartition('z')[2] }}"
    "{{ s.split() | tojson }}{{ s.rsplit(' ', 1) | tojson }}{{ ' a b  c '.split(maxsplit=1) | tojson }}"
    "{{ ' a b  c '.rsplit(none, 1) | tojson }}{{ 'é'.center(4, '*') }}{{ 'é'.ljust(3) }}{{ '-7'.zfill(4) }}"
    "{{ s.upper().startswith(('OÙ', 'x')) }}{{ ['a', 'b'].index('b') }}{{ s[::-1] }}{{ 'a b'.title() }}",
    "values": "{{ messages[2] }} {{ [1, 'a', none, true, 1.5] }} {{ tools is none }} {{ messages[0].name }}|"
    "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% break %}{% endfor %}{{ n.k }}",
}


def sentence_piece(start: int = 0, /, **options: Any) -> bytes:
    model = io.BytesIO()
    if "normalization_rule_name" not in options:
        Path("rules.tsv").write_text(RULES)
        options["normalization_rule_tsv"] = "rules.tsv"
    options = {"vocab_size": 150, "hard_vocab_limit": False, "character_coverage": 1.0, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS[start:] * 4), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()


def numbering(first: list[str], model: bytes, last: list[str]) -> bytes:
    """A vocab.json in another order than the model's pieces, without one of them."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    texts = sorted({pieces.id_to_piece(index) for index in range(3, len(pieces))} - {"!"})
    return json.dumps({text: index for index, text in enumerate(first + texts + last)}, ensure_ascii=False).encode()


def train() -> dict[str, bytes]:
    byte_level = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<|endoftext|>"]
    byte_level.train_from_iterator(CORPUS, 360, 1, special_tokens=specials, show_progress=False)
    byte_level.save_model(".")
    letters = sorted(set("".join(CORPUS)) - {" "})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "water", "cafe", "turn", "##ine", "Hello", *letters]
    llama = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "normalization_rule_name": "identity"}
    llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    gemma = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    contents = {
        "bytes": Path("vocab.json").read_bytes(),
        "merges": Path("merges.txt").read_bytes(),
        "words": "\n".join(words + [f"##{letter}" for letter in letters] + [""]).encode(),
        "t5": sentence_piece(pad_id=0, eos_id=1, unk_id=2, bos_id=-1),
        "unigram": sentence_piece(),
        "target": sentence_piece(2),
        "bpe": sentence_piece(model_type="bpe"),
        "llama": sentence_piece(**llama, user_defined_symbols=["<turn>"], control_symbols=["<reserved>"]),
        "gemma": sentence_piece(**llama, **gemma, add_dummy_prefix=False, user_defined_symbols=["<mask>", "<turn>"]),
    }
    contents["marian"] = numbering(["</s>", "<unk>", "<pad>"], contents["unigram"], ["Ω", ">>fra<<", ">>deu<<"])
    contents["marian-target"] = numbering(["</s>", "<unk>", "<pad>"], contents["target"], [])
    contents["m2m"] = numbering(["<s>", "<pad>", "</s>", "<unk>"], contents["bpe"], ["Ω"])
    whole = transformers.AutoTokenizer.from_pretrained(
        save(model("mbart", {"sentencepiece.bpe.model": "unigram"}), contents)
    )
    contents["whole"] = whole.backend_tokenizer.to_str().encode()
    return contents


def model(model_type: str, files: Files, name: str | None = None, **settings: Any) -> Files:
    settings |= {"tokenizer_class": f"{name}Tokenizer"} if name else {}
    return (
        {"config.json": {"model_type": model_type}} | files | ({"tokenizer_config.json": settings} if settings else {})
    )


def added(first: int, *texts: str) -> dict[str, Any]:
    flags: dict[str, Any] = {
        "<tool>": {"special": False, "normalized": True},
        "<end>": {"lstrip": True, "rstrip": True},
    }
    tokens = [{"content": text, "special": True, "normalized": False} | flags.get(text, {}) for text in texts]
    return {str(index): token for index, token in enumerate(tokens, first)}


def tokenizer_cases(contents: dict[str, bytes]) -> dict[str, Files]:
    pairs, llama = {"vocab.json": "bytes", "merges.txt": "merges"}, {"tokenizer.model": "llama"}
    unigram, bpe = {"sentencepiece.bpe.model": "unigram"}, {"sentencepiece.bpe.model": "bpe"}
    marian = {"source.spm": "unigram", "target.spm": "target", "vocab.json": "marian"}
    size, bpe_size = (
        len(json.loads(contents["bytes"])),
        len(sentencepiece.SentencePieceProcessor(model_proto=contents["bpe"])),
    )
    older = {
        "added_tokens.json": {"<tool>": size, "<new>": size + 1},
        "special_tokens_map.json": {"eos_token": "<new>", "pad_token": {"content": "<end>", "lstrip": True}},
    }
    nllb_codes = transformers.models.nllb.tokenization_nllb.FAIRSEQ_LANGUAGE_CODES
    nllb = {"added_tokens_decoder": added(bpe_size + 1, *nllb_codes, "<mask>"), "additional_special_tokens": nllb_codes}
    m2m_codes = transformers.models.m2m_100.tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
    return {
        "gpt2": model("gpt2", pairs),
        "gptj with older added tokens": model("gptj", pairs | older, eos_token="</s>", add_eos_token=True),
        "gpt2 for llama": model("llama", pairs, "GPT2", add_prefix_space=True, add_bos_token=True, bos_token="<s>"),
        "gpt2 splitting special tokens": model("gpt2", pairs, split_special_tokens=True),
        "gpt_neox": model("gpt_neox", pairs),
        "qwen2": model("qwen2", pairs, "Qwen2", added_tokens_decoder=added(size, "<turn>", "<tool>", "<end>")),
        "bart": model("bart", pairs),
        "bert": model("bert", {"vocab.txt": "words"}),
        "bert cased": model("bart", {"vocab.txt": "words"}, "Bert", do_lower_case=False, tokenize_chinese_chars=False),
        "t5": model("t5", {"spiece.model": "t5"}),
        "mt5": model("mt5", {"spiece.model": "t5"}, "T5", extra_ids=0),
        "pegasus": model("pegasus", {"spiece.model": "t5"}),
        "llama": model("llama", llama, "Llama", add_bos_token=True),
        "llama legacy": model(
            "llama", llama, "Llama", legacy=True, add_eos_token=True, additional_special_tokens=["<new>"]
        ),
        "llama unprefixed": model("llama", llama, "Llama", add_prefix_space=False),
        "llama without a class": model("llama", llama, add_bos_token=True),
        "mistral": model(
            "mistral", llama, "Llama", add_bos_token=True, legacy=False, added_tokens_decoder=added(3, "<new>")
        ),
        "phi3": model("phi3", llama, "Llama", eos_token="<end>", added_tokens_decoder=added(420, "<tool>", "<end>")),
        "unigram without a class": model("llama", {"tokenizer.model": "unigram"}),
        "gemma": model("gemma2", {"tokenizer.model": "gemma"}, add_bos_token=True),
        "xlm-roberta": model("xlm-roberta", unigram),
        "mbart": model("mbart", unigram),
        "mbart whole": model("mbart", {"tokenizer.json": "whole"}, src_lang="ro_RO"),
        "mbart-50": model("mbart", unigram, "MBart50", src_lang="de_DE"),
        "nllb": model("m2m_100", bpe, "Nllb", **nllb),
        "nllb legacy": model("m2m_100", bpe, "Nllb", legacy_behaviour=True, src_lang="deu_Latn", **nllb),
        "m2m_100": model(
            "m2m_100", bpe | {"vocab.json": "m2m"}, additional_special_tokens=[f"__{it}__" for it in m2m_codes]
        ),
        "marian": model("marian", marian),
        "marian separate": model("marian", marian | {"target_vocab.json": "marian-target"}, separate_vocabs=True),
    }


def other_steps(files: Files, contents: dict[str, bytes]) -> bytes:
    """The tokenizer.json of `files`, with steps that no class has, to show which of them transformers keeps."""
    saved = json.loads(transformers.AutoTokenizer.from_pretrained(save(files, contents)).backend_tokenizer.to_str())
    normalizer = saved["normalizer"] or {}
    rules = [it for it in normalizer.get("normalizers", [normalizer]) if it.get("type") == "Precompiled"]
    swap = {"type": "Replace", "pattern": {"String": "w"}, "content": "t"}
    saved["normalizer"] = {"type": "Sequence", "normalizers": [*rules, swap]}
    splitters = [{"type": "Digits", "individual_digits": True}, saved["pre_tokenizer"]]
    if saved["pre_tokenizer"]["type"] == "Sequence":
        splitters[1:] = saved["pre_tokenizer"]["pretokenizers"][-1:]
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    first = tokenizers.processors.TemplateProcessing(single="first $A", special_tokens=[("first", 5)])
    saved["post_processor"] = json.loads(first.__getstate__())
    return json.dumps(saved, ensure_ascii=False, separators=(",", ":")).encode()


def rebuilt_cases(cases: dict[str, Files], contents: dict[str, bytes]) -> dict[str, Files]:
    """Each class over a tokenizer.json that differs from it. It adds those files to `contents`."""

    def whole(source: str, model_type: str, name: str | None = None, **settings: Any) -> Files:
        contents[f"{source}.json"] = other_steps(cases[source], contents)
        return model(model_type, {"tokenizer.json": f"{source}.json"}, name, **settings)

    clean: dict[str, Any] = {"clean_up_tokenization_spaces": True}
    forced: dict[str, Any] = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "gpt2 rebuilt": whole("gpt2", "llama", "GPT2", add_prefix_space=True, add_bos_token=True, **clean),
        "gpt2 cleaned by force": whole("gpt2", "gpt2", **clean, **forced),
        "gpt2 for mistral": whole("gpt2", "mistral", "GPT2"),
        "gpt2 for granite": whole("gpt2", "granite", "GPT2"),
        "gpt2 for starcoder2": whole("gpt2", "starcoder2"),
        "cohere rebuilt": whole("gpt2", "cohere2", "Cohere"),
        "bytes named llama": whole("gpt2", "llama", "Llama"),
        "generic with named tokens": whole("gpt2", "gpt2", eos_token="<new>", pad_token="<pad>", **generic),
        "gpt_neox rebuilt": whole("gpt2", "gpt_neox", pad_token="<pad>", add_bos_token=True),
        "qwen2 rebuilt": whole("gpt2", "qwen2", **generic),
        "qwen3_5 rebuilt": whole("gpt2", "qwen3_5", "Qwen2"),
        "bart rebuilt": whole("bart", "bart"),
        "bert rebuilt": whole("bert", "bert", **clean),
        "t5 rebuilt": whole("t5", "t5", **clean),
        "llama rebuilt": whole("llama", "llama", "Llama"),
        "gemma rebuilt": whole("llama", "gemma2", bos_token="<s>", eos_token="</s>", pad_token=None, mask_token=None),
        "xlm-roberta rebuilt": whole("xlm-roberta", "xlm-roberta"),
        "camembert rebuilt": whole("xlm-roberta", "camembert", bos_token="<s>", eos_token="</s>"),
        "mbart rebuilt": whole("mbart", "mbart"),
        "marian cleaned": cases["marian"] | {"tokenizer_config.json": clean},
    }


def template_cases() -> dict[str, tuple[Files, list[tuple[str, str]]]]:
    def chatty(template: Any, files: Files) -> Files:
        tokens = {"bos_token": "<s>", "image_token": "<image>", "extra_special_tokens": {"marker": "<here>"}}
        files = files | {"vocab.json": "bytes", "merges.txt": "merges"}
        return model("gpt2", files, "GPT2", chat_template=template, add_bos_token=True, **tokens)

    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TURNS}]
    cases = {name: chatty(template, {}) for name, template in TEMPLATES.items()}
    cases["tokens from the pieces"] = model("llama", {"tokenizer.model": "llama"}, chat_template=TURNS)
    cases["named"] = chatty(named, {})
    cases["its own file"] = chatty("wrong", {"chat_template.jinja": "turns"})
    cases["beside a processor's"] = chatty(TURNS, {"chat_template.json": {"chat_template": "wrong"}})
    continued = (chatty(TURNS, {}), [*CHAT, ("assistant", "e ")])
    return {name: (files, CHAT) for name, files in cases.items()} | {"continued": continued}


def save(files: Files, contents: dict[str, bytes]) -> str:
    folder = tempfile.mkdtemp(dir=".")
    for name, file in files.items():
        Path(folder, name).write_bytes(contents[file] if isinstance(file, str) else json.dumps(file).encode())
    return folder


def answers(files: Files, contents: dict[str, bytes]) -> list[tuple[list[int], str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(files, contents))
    encoded = [tokenizer.encode(text) for text in TEXTS]
    if "target_vocab.json" in files:
        size = len(json.loads(contents[files["target_vocab.json"]]))
        return [(ids, tokenizer.decode([it for it in ids if it < size], skip_special_tokens=True)) for ids in encoded]
    return [(ids, tokenizer.decode(ids, skip_special_tokens=True)) for ids in encoded]


def prompt(files: Files, chat: list[tuple[str, str]], contents: dict[str, bytes]) -> Any:
    is_open = chat[-1][0] == "assistant"
    messages = [{"role": role, "content": content} for role, content in chat]
    return transformers.AutoTokenizer.from_pretrained(save(files, contents)).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not is_open, continue_final_message=is_open
    )


def record() -> str:
    contents = train() | {"turns": TURNS.encode()}
    cases = tokenizer_cases(contents)
    cases |= rebuilt_cases(cases, contents)
    conversions = [{"name": name, "files": files, "answers": answers(files, contents)} for name, files in cases.items()]
    templates = [
        {"name": name, "files": files, "messages": chat, "prompt": prompt(files, chat, contents)}
        for name, (files, chat) in template_cases().items()
    ]
    head = {"transformers": transformers.__version__, "texts": TEXTS}
    encoded = {"contents": {name: base64.b64encode(content).decode() for name, content in contents.items()}}
    whole = head | encoded | {"tokenizers": conversions, "templates": templates}
    return json.dumps(whole, ensure_ascii=False, separators=(",", ":")).replace('{"name":', '\n{"name":') + "\n"


if __name__ == "__main__":
    recording = Path(__file__).resolve().parent / "recorded" / "tokenizers.json"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        recording.write_text(record(), encoding="utf-8")
