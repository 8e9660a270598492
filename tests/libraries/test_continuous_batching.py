"""transformers' continuous batching on tiny models. tests/lanes/test_serving.py has the server."""

import copy
import random
from contextlib import contextmanager

import pytest
import strict_plugin
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from support import counted, new_programs
from tiny_models import tiny_decoder

ENGINE = {"num_blocks": 24, "page_size": 8, "max_batch_tokens": 16, "return_logprobs": True}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1}
SLIDING = {"sliding_window": 5, "num_hidden_layers": 2}
ALTERNATING = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}


def decoder(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    # With the usual small weights, attention would hardly change the tokens.
    return tiny_decoder(kind, initializer_range=0.3, pad_token_id=0, eos_token_id=None, **changes)


def prompts(count, seed=0, longest=30):
    generator = random.Random(seed)
    return [generator.choices(range(64), k=generator.randint(1, longest)) for _ in range(count)]


def configs(generation=(), **engine):
    return {
        "generation_config": GenerationConfig(**GREEDY | dict(generation)),
        "continuous_batching_config": ContinuousBatchingConfig(**ENGINE | engine),
    }


@contextmanager
def serving(model, generation=(), **engine):
    """Yields a running manager, for a copy of the model on the device."""
    on_device = copy.deepcopy(model).to("tpu")
    with on_device.continuous_batching_context_manager(**configs(generation, **engine)) as manager:
        yield manager


def results_of(manager, names):
    results = {
        result.request_id: result for result in (manager.get_result(timeout=200) for _ in names)
    }
    return [results[name] for name in names]


def answers(manager, requests):
    return results_of(manager, manager.add_requests(requests))


@torch.no_grad()
def logits_for(model, prompt, result):
    """Returns the logits that led to each token of a result, from the CPU and without any cache."""
    assert result.error is None and len(result.generated_tokens) == GREEDY["max_new_tokens"]
    return model(torch.tensor([prompt + result.generated_tokens])).logits[0, len(prompt) - 1 : -1]


def assert_near(logprobs, expected):
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=1e-4)


def assert_answers(manager, model, requests):
    for prompt, result in zip(requests, answers(manager, requests), strict=True):
        best = logits_for(model, prompt, result).log_softmax(1).max(1)
        assert result.generated_tokens == best.indices.tolist()
        assert_near(result.logprobs, best.values)


def cache_of(manager):
    return manager.batch_processor.cache


@pytest.mark.parametrize(
    ("kind", "changes", "is_paged"),
    [
        ("gpt2", {}, True),
        ("gemma3_text", ALTERNATING, True),
        ("gpt_oss", ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 1}, False),
    ],
    ids=["learned positions", "sliding windows", "sinks"],
)
def test_answers_are_the_cpus(kind, changes, is_paged):
    model = decoder(kind, **changes)
    with serving(model) as manager:
        assert_answers(manager, model, prompts(6))
        assert cache_of(manager).layers.is_paged == is_paged


@pytest.mark.alone
def test_after_the_warm_up_nothing_compiles_and_the_cache_is_never_copied():
    model = decoder()
    with serving(model, num_blocks=4096, max_batch_tokens=64) as manager:
        torch.tpu.reset_metrics()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_reserved()
        for seed in range(24):
            assert_answers(manager, model, prompts(1 + seed % 4, seed))
        assert new_programs() == 0 and counted("executions") > 128
        assert torch.tpu.max_memory_reserved() - before < cache_of(manager).pages[0][0].nbytes


def test_shared_prefixes_and_requests_that_lose_their_pages():
    model, prefix = decoder(), list(range(20))
    requests = [prefix + rest for rest in prompts(8, longest=12)]
    with serving(model, num_blocks=8, safety_margin=0.0) as manager:
        assert_answers(manager, model, requests)


def test_generate_batch_forks_requests_and_gives_log_probabilities():
    model, requests = decoder(), prompts(3)
    sampling = {"do_sample": True, "top_k": 2, "num_return_sequences": 3}
    options = configs(sampling)
    results = copy.deepcopy(model).to("tpu").generate_batch(requests, **options).values()
    assert len({tuple(result.generated_tokens) for result in results}) > 3 and len(results) == 9
    for result, prompt in zip(results, (x for x in requests for _ in range(3)), strict=True):
        logits = logits_for(model, prompt, result)
        chosen = logits[range(len(logits)), result.generated_tokens]
        assert_near(result.logprobs, chosen - logits.topk(2).values.logsumexp(1))


def test_a_bad_request_gets_its_error_and_harms_no_other():
    model, (good,) = decoder(), prompts(1)
    bad_requests = {
        "has token 64": {"input_ids": [1, 64]},
        "is empty": {"input_ids": []},
        "holds at most": {"input_ids": [1] * 500},
        "temperature": {"input_ids": [1], "temperature": float("nan")},
        "top_k": {"input_ids": [1], "top_k": 2**40},
        "max_new_tokens": {"input_ids": [1], "max_new_tokens": 2.5},
    }
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 5}
    with serving(model, sampling, per_request_processors=True) as manager:
        names = [manager.add_request(**request) for request in bad_requests.values()]
        manager.cancel_request(manager.add_request(good, max_new_tokens=150))
        *failed, answered = results_of(manager, [*names, manager.add_request(good, top_k=1)])
    assert all(cause in result.error for cause, result in zip(bad_requests, failed, strict=True))
    assert answered.generated_tokens == logits_for(model, good, answered).argmax(1).tolist()


def test_a_pause_frees_the_cache_and_may_replace_the_weights():
    model, requests = decoder(), prompts(3)
    with serving(model) as manager:
        assert_answers(manager, model, requests)
        before = torch.tpu.memory_allocated()
        with manager.pause(release_memory=True) as released:
            assert before - torch.tpu.memory_allocated() >= released > 0
            model.lm_head.weight.data = torch.randn(64, 32)
            manager.model.lm_head.weight.data = model.lm_head.weight.data.to("tpu")
        # The prompts' first pages are found in the cache that has come back.
        assert_answers(manager, model, requests)


def test_the_callers_device_and_autocast_do_not_matter():
    model = decoder()
    on_second = copy.deepcopy(model).to(f"tpu:{torch.tpu.device_count() - 1}")
    with torch.device("tpu"), torch.autocast("tpu"):
        manager = on_second.init_continuous_batching(**configs())
        manager.warmup()
    manager.start()
    try:
        assert_answers(manager, model, prompts(2))
        assert cache_of(manager).graphs
    finally:
        manager.destroy()


def test_a_model_that_reads_values_runs_eagerly():
    model = decoder(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with serving(model) as manager:
        assert_answers(manager, model, prompts(3))
        assert not cache_of(manager).graphs


@pytest.mark.mesh("data=2,model=2", strict=True)
def test_a_mesh_splits_a_cache_that_is_sized_from_its_memory():
    limit = strict_plugin.numbers().bytes_limit = 8 << 20
    model = decoder(max_position_embeddings=2**16)
    with serving(model, num_blocks=None, max_memory_percent=0.8) as manager:
        assert_answers(manager, model, prompts(4))
        keys, values = cache_of(manager).pages[0]
        assert torch.tpu.sharding(keys) == (None, None, "data", "model")
    assert 0.7 < (keys.nbytes + values.nbytes) / (4 * limit) <= 0.8
