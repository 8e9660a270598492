"""The commonest job: Trainer in bfloat16, on batches that are padded to their longest row."""

import pytest
import torch
from accelerate.state import AcceleratorState
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

VOCABULARY, PADDING = 64, 0
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
# Dropout is off, because each device draws its own random numbers.
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8},
}
# One unit in the last place of a bfloat16.
TOLERANCE = torch.finfo(torch.bfloat16).eps


def collate(rows):
    ids = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    is_text = ids != PADDING
    return {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}


def fine_tune(kind, device, folder):
    """Returns each step's loss, and the norm of its gradient."""
    torch.manual_seed(0)
    options = SIZES | ARCHITECTURES[kind] | {"initializer_range": 0.1}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, vocab_size=VOCABULARY, **options)
    )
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
    AcceleratorState._reset_state(reset_partial_state=True)
    assert model.device.type == device
    steps = trainer.state.log_history[:-1]
    return [step["loss"] for step in steps], [step["grad_norm"] for step in steps]


@pytest.mark.parametrize(
    "kind",
    ["llama", *(pytest.param(k, marks=pytest.mark.slow) for k in ("gpt2", "qwen3", "gemma2"))],
)
def test_losses_and_gradients_follow_the_cpus(kind, tmp_path):
    losses, norms = fine_tune(kind, "tpu", tmp_path)
    expected_losses, expected_norms = fine_tune(kind, "cpu", tmp_path)
    assert losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(expected_losses, rel=TOLERANCE)
    assert norms == pytest.approx(expected_norms, rel=TOLERANCE)
