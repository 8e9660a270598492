"""An unchanged Trainer script fine-tunes a model that one chip has no room for."""

import re
import time
from pydoc_data.topics import topics
from unittest import mock

import fine_tune
import pytest
import strict_plugin
import torch
from transformers import ByT5Tokenizer, Trainer

from forking import fork
from support import mesh_variables, suite_variables
from tiny_models import tiny_decoder

MIB = 1 << 20


def short_paragraphs():
    """Returns sentences of 5 to 16 words, which give batches of different lengths."""
    sentences = re.findall(r"\b[A-Z][a-z ,]+\.", " ".join(" ".join(topics.values()).split()))
    return "\n\n".join(sorted({text for text in sentences if 5 <= len(text.split()) <= 16}))


def run(flags, bytes_limit):
    """Returns the script's results, or the message with which it ran out of memory."""
    torch.tpu.init()
    numbers = strict_plugin.numbers()
    if bytes_limit:
        numbers.bytes_limit = bytes_limit
    step, lengths = Trainer.training_step, []

    def noting_length(self, model, batch, *arguments):
        lengths.append(batch["input_ids"].size(1))
        return step(self, model, batch, *arguments)

    with mock.patch.object(Trainer, "training_step", noting_length):
        try:
            losses, answer = fine_tune.main(flags.split())
        except torch.OutOfMemoryError as error:
            return str(error)
    assert numbers.violations == 0 and len(set(lengths)) > 1
    print(f"lengths {lengths}, peak of the fullest chip {numbers.fullest_peak_bytes / MIB:.1f} MiB")
    print(f"{time.process_time():.0f} s of processor time", torch.tpu.metrics())
    return losses, answer


def check(flags, folder, bytes_limit):
    (folder / "text").write_text(short_paragraphs())
    flags = f"{flags} --text {folder}/text"
    variables = suite_variables() | strict_plugin.VARIABLES | mesh_variables("all")
    on_one_chip = variables | {"TORCH_TPU_MESH": "off"}

    assert "TORCH_TPU_MESH=all" in fork(run, flags, bytes_limit, **on_one_chip).value
    found, expected = fork(run, flags, bytes_limit, **variables), fork(run, flags, 0, **on_one_chip)
    print(found.stdout, expected.stdout)
    (losses, answer), (expected_losses, expected_answer) = found.value, expected.value
    # One step of bfloat16 is between 0.4% and 0.8% of a value.
    assert losses == pytest.approx(expected_losses, rel=2**-7)
    assert answer == expected_answer
    return answer


def test_a_tiny_model(tmp_path):
    tokenizer = ByT5Tokenizer()
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    model = tiny_decoder(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    check(f"--model {tmp_path} --steps 3 --length 96 --new-tokens 2", tmp_path, 7 * MIB)


def test_smollm2(tmp_path, pytestconfig, monkeypatch):
    if not pytestconfig.getoption("--sweep"):
        pytest.skip("takes minutes, so it needs --sweep")
    monkeypatch.setattr("forking.TIMEOUT_SECONDS", 1800)
    assert check("--steps 4 --new-tokens 8", tmp_path, 512 * MIB).startswith(" Paris")
