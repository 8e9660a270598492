"""Fine-tunes a pretrained language model with LoRA, through transformers' Trainer, in bfloat16.

Nothing here is particular to the device but the import of torch_tpu. The default text is the
language reference that comes with Python, by the Python Software Foundation.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import torch_tpu  # noqa: F401
from common.job import STEPS_PER_SAVE, at_least
from common.text import read_text
from common.tuning import load, rows_of


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, help="a file to learn from, with empty lines between paragraphs")
    add("--steps", type=at_least(1), default=20, help="of training, in all")
    add("--batch-size", type=at_least(1), default=4, help="rows per step")
    add("--length", type=at_least(2), default=64, help="the most tokens in a row")
    add("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    add("--cpu", action="store_true", help="train on the CPU, to compare the losses")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> list[float]:
    """Returns the loss of every step, those before a resume included."""
    options = parse_arguments(arguments)
    text = read_text(options.text)
    model, tokenizer = load(options.model)
    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.checkpoint or Path(scratch)
        last_checkpoint = get_last_checkpoint(folder) if folder.is_dir() else None
        settings = TrainingArguments(
            str(folder),
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            bf16=True,
            learning_rate=1e-3,
            # A constant rate lets a later run go on to more --steps.
            lr_scheduler_type="constant",
            logging_steps=1,
            save_steps=STEPS_PER_SAVE,
            save_total_limit=2,
            report_to="none",
            use_cpu=options.cpu,
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=rows_of(text, tokenizer, options.length),
            # The collator pads each batch to its longest row.
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        if last_checkpoint:
            print(f"resuming from {last_checkpoint}")
        trainer.train(resume_from_checkpoint=last_checkpoint)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"losses on {settings.device.type}:", *(f"{loss:.3f}" for loss in losses))
    return losses


if __name__ == "__main__":
    main()
