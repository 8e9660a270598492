"""Language models from transformers, unmodified."""

import demo
import pytest
import torch
from torch._dynamo.utils import counters

from support import OUR_WARNINGS_FAIL, on_both_devices, to
from tiny_models import tiny_decoder

SETTINGS = {"vocab_size": 512, "num_hidden_layers": 2, "initializer_range": 0.2}


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.optimized)])
def test_a_model_learns_and_generates_as_on_the_cpu(kind):
    ids = torch.randint(3, 512, (24,))

    def learn_and_generate(model, _):
        run = demo.Run()
        demo.fine_tune(model, [ids[None]] * 3, "float32", run)
        demo.generate(model, ids[:6], 6, run)
        return run

    tpu, cpu = on_both_devices(learn_and_generate, tiny_decoder(kind, **SETTINGS))
    assert tpu.losses == pytest.approx(cpu.losses, rel=1e-4) and tpu.losses[-1] < tpu.losses[0]
    assert tpu.tokens == cpu.tokens


@pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)
def test_a_static_cache_compiles_by_itself():
    model, ids = tiny_decoder("gpt2", **SETTINGS), torch.randint(3, 512, (1, 18))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**inputs, **options)
    counters.clear()
    result = model.to("tpu").generate(**to("tpu", inputs), **options)
    assert counters["aot_autograd"]["ok"] == 1 and result.tolist() == expected.tolist()
