"""Language models from transformers, unmodified."""

import copy
import sys

import demo
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from support import OUR_WARNINGS_FAIL

TEXT = "It is a truth universally acknowledged, that a single man in possession of a good fortune"


def small_llama():
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=172,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config).eval()


def assert_learns_and_generates_as_on_the_cpu(model, ids):
    tpu, cpu = runs = demo.Run(), demo.Run()
    for device, run in zip(("tpu", "cpu"), runs, strict=True):
        learner = copy.deepcopy(model).to(device)
        demo.fine_tune(learner, [ids[None]] * 3, "float32", run)
        demo.generate(learner, ids[:6], 6, run)
    assert tpu.losses == pytest.approx(cpu.losses, rel=1e-4) and tpu.losses[-1] < tpu.losses[0]
    assert tpu.tokens == cpu.tokens


@pytest.mark.slow
def test_pretrained_gpt2():
    name = "openai-community/gpt2"
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT).input_ids)
    assert_learns_and_generates_as_on_the_cpu(AutoModelForCausalLM.from_pretrained(name), ids)


def test_llama_with_grouped_heads():
    assert_learns_and_generates_as_on_the_cpu(small_llama(), torch.randint(3, 512, (24,)))


@pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)
def test_a_static_cache_compiles_by_itself():
    name = "openai-community/gpt2"
    inputs = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**inputs, **options)
    counters.clear()
    result = model.to("tpu").generate(**inputs.to("tpu"), **options)
    assert counters["aot_autograd"]["ok"] == 1 and result.tolist() == expected.tolist()


def test_the_demo_runs_on_a_model_in_a_folder(tmp_path, monkeypatch, capsys):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = small_llama()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    options = f"--model {tmp_path} --steps 2 --length 16 --new-tokens 2"
    monkeypatch.setattr(sys, "argv", ["demo.py", *options.split()])
    demo.main()
    assert "fallbacks: none\nThe losses agree" in capsys.readouterr().out
