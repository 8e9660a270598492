"""Work whose shapes keep changing, on unmodified models from transformers."""

import copy
import random
from pathlib import Path

import torch

from support import new_programs
from tiny_models import tiny_decoder
from torch_tpu import _C

MODELS = ["llama", "qwen3", "gpt2"]
VOCABULARY = 64
SETTINGS = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}


def model_pair(name, **changes):
    torch.manual_seed(0)
    model = tiny_decoder(name, **SETTINGS, **changes)
    # No token ends a text, so that generate() runs for as long as it is asked to.
    model.generation_config.eos_token_id = VOCABULARY
    return copy.deepcopy(model).to("tpu"), model


def prompts(length, style):
    ids = torch.randint(3, VOCABULARY, (3 if style == "left-padded" else 1, length))
    ids[1:, : length // 2] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, inputs, tokens, style):
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    options = SAMPLING if style == "sampling" else {}
    result = model.generate(**inputs, max_new_tokens=tokens, **options).cpu()
    assert result.size(1) == inputs["input_ids"].size(1) + tokens
    return result


def count_generation(name, style):
    """Returns the number of programs after 32 tokens, after 256, and after 20 more prompts."""
    model, reference = model_pair(name)
    # The lengths include both ends of the range, and both sides of a bucket's edge.
    lengths = [1, 2, 8, 9, 122, 128, *random.Random(0).sample(range(10, 120), 14)]
    counts = []
    for calls in [(7, 32)], [(7, 256)], [(length, 8) for length in lengths]:
        for length, tokens in calls:
            inputs = prompts(length, style)
            result = generate(model, inputs, tokens, style)
            if style != "sampling":
                assert torch.equal(result, generate(reference, inputs, tokens, style))
        counts.append(new_programs())
    return counts


def train(model, lengths):
    """Rows are padded on the right, as a collator leaves them. Returns the losses."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    generator = torch.Generator().manual_seed(0)
    for length in lengths:
        ids = torch.randint(3, VOCABULARY, (2, length), generator=generator)
        ids[1, length // 2 :] = 0
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        batch["labels"] = ids.masked_fill(ids == 0, -100)
        loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def count_training(name):
    # Most of the time goes into attention's scores, of which each head has its own.
    model, reference = model_pair(name, num_attention_heads=1, num_key_value_heads=1)
    lengths = [*random.Random(0).sample(range(10, 256), 25), 8, 9, 128, 129, 256]
    # Only GPT-2 has dropout, whose random draws differ from the CPU's.
    losses = train(model.train(), lengths)
    if name != "gpt2":
        torch.testing.assert_close(losses, train(reference, lengths), rtol=1e-4, atol=0)
    return new_programs()


def count_compiled(how):
    torch.manual_seed(0)
    reference = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = torch.compile(copy.deepcopy(reference).to("tpu"), dynamic=how == "dynamic" or None)
    for length in random.Random(0).sample(range(8, 257), 50):
        x = torch.randn(3, length, 16)
        given = x.to("tpu")
        if how == "marked":
            torch._dynamo.mark_dynamic(given, 1)
        with torch.no_grad():
            torch.testing.assert_close(model(given).cpu(), reference(x))
    return new_programs()


def programs_of_epochs(folder):
    """Returns the new programs of full batches, of a smaller last batch, and of later epochs."""
    model, _ = model_pair("llama")
    optimizer, programs = torch.optim.AdamW(model.parameters()), []
    for phase, batches in enumerate([[8, 8, 8], [5], [8, 8, 8, 5] * 3]):
        saved = Path(folder, str(phase))
        saved.mkdir(parents=True)
        _C.save_programs_in(str(saved))
        for rows in batches:
            ids = torch.randint(3, VOCABULARY, (rows, 20)).to("tpu")
            model(ids, labels=ids).loss.backward()
            assert all(weight.grad.norm().item() > 0 for weight in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        # A held update would otherwise save its program among those of the next phase.
        torch.tpu.synchronize()
        programs.append(sorted(path.name for path in saved.iterdir()))
    return programs


def save_padded_programs(folder):
    """Saves the programs of generation and training, once their dynamic dimensions are known."""
    model, _ = model_pair("llama")
    for length in (18, 20, 40):
        _C.save_programs_in(folder if length == 40 else None)
        generate(model, prompts(length, "left-padded"), 3, "sampling")
        train(model, [length, length + 3])
    return sorted(map(str, Path(folder).iterdir()))
