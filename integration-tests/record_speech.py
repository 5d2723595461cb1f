"""Records what transformers hears, for `speech/` to hold Penstock against.

    pip install torch transformers peft
    python integration-tests/record_speech.py

It rewrites `recorded/whisper*.json`. The tiny models have windows of one second, and weights as in `record.py`.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from record import fill, weights, write

Json = dict[str, Any]

END, START, NO_TIMESTAMPS, RATE = 40, 41, 49, 16000
SHAPE = dict(
    vocab_size=101,
    d_model=24,
    encoder_layers=2,
    encoder_attention_heads=3,
    encoder_ffn_dim=40,
    decoder_attention_heads=3,
    decoder_ffn_dim=40,
    max_source_positions=50,
    max_target_positions=40,
    bos_token_id=END,
    eos_token_id=END,
    pad_token_id=END,
    decoder_start_token_id=START,
)
GENERATION: Json = dict(
    eos_token_id=END,
    pad_token_id=END,
    decoder_start_token_id=START,
    no_timestamps_token_id=NO_TIMESTAMPS,
    prev_sot_token_id=47,
    max_initial_timestamp_index=5,
    max_length=40,
    suppress_tokens=[3, 7, START, 42, 43, 44, 45, 46, 47, 48],
    begin_suppress_tokens=[5, END],
)
MULTILINGUAL: Json = dict(
    is_multilingual=True,
    lang_to_id={"<|en|>": 42, "<|de|>": 43},
    task_to_id={"translate": 44, "transcribe": 45},
    forced_decoder_ids=[[1, None], [2, 45]],
    alignment_heads=[[0, 2], [1, 0], [1, 1]],
)
TINY: dict[str, tuple[Json, Json]] = {
    "whisper": (dict(num_mel_bins=80, decoder_layers=2), MULTILINGUAL),
    # It has large-v3's mel bins, a distilled model's short decoder, and a head of its own.
    "whisper-english": (
        dict(num_mel_bins=128, decoder_layers=1, tie_word_embeddings=False),
        dict(is_multilingual=False, alignment_heads=[[0, 1]]),
    ),
}
# Each has a number of samples, and what is asked beside segments with their words.
CASES: list[tuple[int, Json]] = [
    (9000, {}),
    (16000, {"num_beams": 3}),
    (12345, {"prompt": "t9 t12 t4"}),
    (53_333, {}),
    (40_100, {"condition_on_prev_tokens": True, "prompt": "t20 t21"}),
    (36_000, {"num_beams": 2, "repetition_penalty": 1.5}),
    (7000, {"language": "de"}),
    (30_000, {"language": "en", "task": "translate"}),
]


def sound(count: int) -> torch.Tensor:
    """Bursts of noise over a sawtooth whose pitch steps, as in `speech/mod.rs`."""
    at = torch.arange(count)
    return weights("noise", [count]) * (at // 1200 * 7 % 5) / 8 + at * (3 + at // 2000 % 7) % 128 / 512


def hear(network: Any, count: int, asked: Json) -> Json:
    extractor = transformers.WhisperFeatureExtractor(feature_size=network.config.num_mel_bins, chunk_length=1)
    whole = dict(truncation=False, padding="longest") if count > RATE else {}
    inputs = extractor(
        sound(count).numpy(), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
    )
    options = {name: value for name, value in asked.items() if name != "prompt"}
    if "prompt" in asked:
        options["prompt_ids"] = torch.tensor([47, *(int(word[1:]) for word in asked["prompt"].split())])
    timed = network.generate(
        **inputs, return_timestamps=True, return_token_timestamps=True, return_segments=True, **options
    )
    segments, words = [], []
    for segment in timed["segments"][0]:
        tokens, ends = segment["tokens"].tolist(), [round(it, 2) for it in segment["token_timestamps"].tolist()]
        if text := [token for token in tokens if token < END]:
            segments.append([round(float(segment["start"]), 2), round(float(segment["end"]), 2), text])
            words += [end for token, end in zip(tokens, ends) if token < END]
    # Without their rules, a random model writes timestamps at which transformers would start over for ever.
    banned = {} if count > RATE else {"suppress_tokens": [*GENERATION["suppress_tokens"], *range(NO_TIMESTAMPS, 101)]}
    plain = network.generate(**inputs, **options, **banned)[0].tolist()
    return {
        "samples": count,
        "asked": asked,
        "tokens": [it for it in plain if it < END],
        "segments": segments,
        "ends": words,
    }


def record(name: str, folder: Path) -> Json:
    shape, generation = TINY[name]
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**SHAPE, **shape)).save_pretrained(folder)
    shapes = fill(folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps(GENERATION | generation))
    network = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    cases = [hear(network, *case) for case in CASES if generation["is_multilingual"] or "language" not in case[1]]
    config = json.loads((folder / "config.json").read_text())
    return {"config": config, "generation_config": GENERATION | generation, "shapes": shapes, "cases": cases}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for tiny in TINY:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            write(tiny, record(tiny, Path(scratch)))
