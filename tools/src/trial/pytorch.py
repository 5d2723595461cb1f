"""Times transformers on PyTorch as `penstock bench` times Penstock: random weights, a prefill, then greedy steps.

`penstock trial speed` runs it, with one JSON argument. It prints a line of JSON for each size.
"""

import json
import sys
import time
from typing import Any

LACKING = 3

try:
    import torch
    import transformers
except ImportError as error:
    print(f"lacking: {error}")
    sys.exit(LACKING)


def build(job: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**job["config"])
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device(job["device"]):
        return kind.from_config(config, dtype=getattr(torch, job["dtype"])).eval()


def now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_round(model: Any, batch: int, length: int, decode_steps: int) -> tuple[float, float]:
    """The seconds of the prefill, up to the first logits, and of all the decode steps."""
    prompts = torch.randint(model.config.vocab_size, (batch, length), device=model.device)
    start = now(model)
    if model.config.is_encoder_decoder:
        fixed, name = {"encoder_outputs": model.get_encoder()(input_ids=prompts)}, "decoder_input_ids"
        prompts = torch.zeros_like(prompts[:, :1])
    else:
        fixed, name = {"logits_to_keep": 1}, "input_ids"
    output = model(**{name: prompts}, **fixed, use_cache=True)
    prefilled = now(model)
    for _ in range(decode_steps):
        tokens = output.logits[:, -1:].argmax(-1)
        output = model(**{name: tokens}, **fixed, use_cache=True, past_key_values=output.past_key_values)
    return prefilled - start, now(model) - prefilled


def main() -> None:
    job = json.loads(sys.argv[1])
    if job["device"] == "cuda" and not torch.cuda.is_available():
        print(f"lacking: torch {torch.__version__} finds no GPU")
        sys.exit(LACKING)
    print(f"using: torch {torch.__version__} and transformers {transformers.__version__}, eager, on {job['device']}")
    model, steps = build(job), job["decode_steps"]
    for batch, length in job["sizes"]:
        try:
            with torch.inference_mode():
                time_round(model, batch, length, steps)
                prefill, decode = time_round(model, batch, length, steps)
        except torch.OutOfMemoryError:
            print(f"{batch} sequences of {length} tokens do not fit")
            continue
        rates = {
            "prefill_tokens_per_second": batch * length / prefill,
            "decode_tokens_per_second": batch * steps / decode,
        }
        print(json.dumps({"batch": batch, "length": length, **rates}), flush=True)


main()
