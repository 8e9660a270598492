"""Fine-tunes all weights of a language model with transformers' Trainer, and then generates.

It is a script for one device, and nothing in it is particular to "tpu" but the import of torch_tpu.
With TORCH_TPU_MESH=all, it uses all chips of the host, and no chip has to hold the whole model. The
default text is the language reference that comes with Python, by the Python Software Foundation.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

import torch_tpu  # noqa: F401
from common.job import at_least
from common.text import read_text
from common.tuning import load, rows_of


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, help="a file to learn from, with empty lines between paragraphs")
    add("--steps", type=at_least(1), default=20, help="of training")
    add("--batch-size", type=at_least(1), default=8, help="rows per step, on all chips together")
    add("--length", type=at_least(2), default=64, help="the most tokens in a row")
    add("--prompt", default="The capital of France is", help="a text to continue afterwards")
    add("--new-tokens", type=at_least(1), default=16, help="how many to generate")
    add("--output", type=Path, help="a folder to save the model to")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> tuple[list[float], str]:
    """Returns the loss of every step, and the continuation of the prompt."""
    options = parse_arguments(arguments)
    text = read_text(options.text)
    model, tokenizer = load(options.model)

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            bf16=True,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=rows_of(text, tokenizer, options.length),
            # The collator pads each batch to its longest row.
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    if options.output:
        trainer.save_model(str(options.output))

    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    # Trainer has turned the key-value cache off.
    tokens = model.eval().generate(
        **prompt, max_new_tokens=options.new_tokens, do_sample=False, use_cache=True
    )
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])
    print(f"> {options.prompt}\n{answer}")
    return losses, answer


if __name__ == "__main__":
    main()
