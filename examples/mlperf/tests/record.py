"""Records what transformers generates from the tiny GPT-J. It needs torch: run `python -m tests.record`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import tiny_gptj
import torch
from samples import REFERENCE_PROMPT
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import RECORDED, records_with_a_long_one

with TemporaryDirectory() as folder:
    tiny_gptj.save(Path(folder))
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    with RECORDED.open("w") as file:
        for record in records_with_a_long_one():
            prompt = tokenizer(REFERENCE_PROMPT.format_map(record), truncation=True, max_length=1919).input_ids
            ids = model.generate(
                torch.tensor([prompt]),
                num_beams=4,
                min_new_tokens=30,
                max_new_tokens=128,
                early_stopping=True,
                pad_token_id=tokenizer.eos_token_id,
            )
            print(json.dumps(ids[0, len(prompt) :].tolist(), separators=(",", ":")), file=file)
