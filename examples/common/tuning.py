"""The model and the rows of text for the examples that use transformers' Trainer."""

import re
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# A paragraph with fewer words is probably a heading or a horizontal rule, and is left out.
FEWEST_WORDS = 5


def rows_of(text: str, tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    """Returns a training row for each paragraph, or several rows for a long paragraph."""
    paragraphs = [paragraph.split() for paragraph in re.split(r"\n\s*\n", text)]
    paragraphs = [" ".join(words) for words in paragraphs if len(words) >= FEWEST_WORDS]
    if not paragraphs:
        sys.exit(f"the text has no paragraph of at least {FEWEST_WORDS} words")
    rows = []
    for ids in tokenizer(paragraphs).input_ids:
        # No row starts at a paragraph's last token, because that row would have nothing to predict.
        starts = range(0, len(ids) - 1, length)
        rows += [{"input_ids": ids[start : start + length]} for start in starts]
    return rows


def load(name: str) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {name}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer
