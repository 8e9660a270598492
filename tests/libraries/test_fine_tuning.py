"""The commonest job: Trainer in bfloat16, on batches that are padded to their longest row."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

from support import reset_accelerate
from tiny_models import tiny_decoder

PADDING = 0
SIZES = {"num_attention_heads": 2, "initializer_range": 0.1}
LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
# Dropout is off, because each device draws its own random numbers.
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8},
}
# The tolerance is one unit in the last place of a bfloat16.
TOLERANCE = torch.finfo(torch.bfloat16).eps


def collate(rows):
    ids = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    is_text = ids != PADDING
    return {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}


def fine_tune(kind, device, folder):
    """Returns each step's loss, and the norm of its gradient."""
    torch.manual_seed(0)
    model = tiny_decoder(kind, **SIZES, **ARCHITECTURES[kind])
    rows = [torch.arange(1, length) for length in torch.randint(18, 32, [16]).tolist()]
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=True,
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=device == "cpu",
    )
    trainer = Trainer(model, arguments, train_dataset=rows, data_collator=collate)
    trainer.train()
    reset_accelerate()
    assert model.device.type == device
    steps = trainer.state.log_history[:-1]
    return [step["loss"] for step in steps], [step["grad_norm"] for step in steps]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_losses_and_gradients_follow_the_cpus(kind, tmp_path):
    losses, norms = fine_tune(kind, "tpu", tmp_path)
    expected_losses, expected_norms = fine_tune(kind, "cpu", tmp_path)
    assert losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(expected_losses, rel=TOLERANCE)
    assert norms == pytest.approx(expected_norms, rel=TOLERANCE)
