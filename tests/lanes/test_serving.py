"""`transformers serve` on loopback, asked by the `openai` client, and more architectures."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import mesh_variables

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("libraries", "../benchmarks")]
import test_continuous_batching as tiny

pytestmark = pytest.mark.whole_lane
TOKENS = 12
SMALL_BATCHES = "--continuous-batching", "--cb-num-blocks", "32", "--cb-max-batch-tokens", "64"


@pytest.fixture(scope="module")
def benchmark():
    """Its module imports `openai`, which only this lane installs."""
    import serving

    return serving


def start(benchmark, folder, *options, **variables):
    # A server gets XLA's own defaults, and one device.
    usual = {"XLA_FLAGS": "", "TORCH_TPU_CPU_DEVICES": "1"}
    return benchmark.Server(folder, "tpu", *options, **usual | variables)


@pytest.fixture(scope="module")
def server(benchmark, tmp_path_factory):
    """Sizes its own cache. All tests together must not make it compile."""
    options = "--continuous-batching", "--dtype", "float32", "--cb-max-memory-percent", "0.1"
    with start(benchmark, tmp_path_factory.mktemp("server"), *options) as server:
        server.programs_when_ready = server.programs()
        yield server


@pytest.fixture(scope="module")
def tokenizer(benchmark):
    return AutoTokenizer.from_pretrained(benchmark.MODEL)


@pytest.fixture(scope="module")
def expected(benchmark, tokenizer):
    """Sixteen questions, each with the answer of `generate` on the CPU in float32."""
    model = AutoModelForCausalLM.from_pretrained(benchmark.MODEL, dtype=torch.float32)
    questions = [benchmark.question(number) for number in range(16)]
    # This one is longer than a page, and than a batch.
    questions[-1][0]["content"] += " Do not forget the gulls." * 90
    pairs = []
    for messages in questions:
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        pairs.append((messages, tokenizer.decode(answer, skip_special_tokens=True)))
    return pairs


def at_once(server, *askers):
    """Calls each asker with a function that creates a chat completion. Returns their results."""

    async def ask_all():
        async with server.client() as client:

            def create(messages, **options):
                usual = {"model": server.model, "max_tokens": TOKENS, "temperature": 0}
                return client.chat.completions.create(messages=messages, **usual | options)

            return await asyncio.gather(*(ask(create) for ask in askers), return_exceptions=True)

    return asyncio.run(ask_all())


def whole(messages, **options):
    async def ask(create):
        return (await create(messages, **options)).choices[0].message.content

    return ask


def streamed(messages, leave_after=None, **options):
    async def ask(create):
        pieces = []
        async with await create(messages, stream=True, **options) as stream:
            async for chunk in stream:
                pieces += filter(None, (choice.delta.content for choice in chunk.choices))
                if len(pieces) == leave_after:
                    break
        return pieces

    return ask


def assert_has_not_compiled(server):
    assert server.programs() == server.programs_when_ready > 0


def test_streamed_and_whole_answers_are_the_cpus(server, expected):
    messages, answer = expected[0]
    (pieces,) = at_once(server, streamed(messages))
    assert "".join(pieces) == answer and len(pieces) > TOKENS / 2
    assert at_once(server, whole(messages)) == [answer]
    assert_has_not_compiled(server)


def test_only_the_models_process_takes_the_device(server):
    def has_plugin(process):
        return any("xla_cpu_pjrt" in region.path for region in process.memory_maps())

    assert has_plugin(server.engine()) and not has_plugin(server.process)


def test_sixteen_clients_with_cancellations_among_them(server, expected):
    leaving = [streamed(messages, leave_after=2, max_tokens=4000) for messages, _ in expected[:4]]
    results = at_once(server, *leaving, *(whole(messages) for messages, _ in expected[4:]))
    assert results[4:] == [answer for _, answer in expected[4:]]
    for pieces, (_, answer) in zip(results[:4], expected, strict=False):
        assert len(pieces) == 2 and answer.startswith("".join(pieces))
    # The cancelled requests must have stopped.
    assert server.engine().cpu_percent(interval=2) < 10
    assert_has_not_compiled(server)


def test_a_bad_or_oversized_request_gets_its_error_and_harms_no_other(server, expected):
    messages, answer = expected[1]
    odd_length = {"generation_config": json.dumps({"max_new_tokens": 2.5})}
    first, *errors, last = at_once(
        server,
        whole(messages),
        whole([{"role": "user", "content": "gull " * 9000}]),
        whole(messages, model="another"),
        whole(messages, temperature="hot"),
        whole(messages, max_tokens=None, extra_body=odd_length),
        whole(messages),
    )
    assert first == last == answer and at_once(server, whole(messages)) == [answer]
    assert [error.status_code for error in errors] == [400, 400, 400, 500]
    assert "8192" in errors[0].response.text
    assert_has_not_compiled(server)


def test_memory_is_flat_over_a_thousand_requests(server):
    async def complete(count):
        numbers = iter(range(count))

        async def keep_asking(client):
            for number in numbers:
                options = {"prompt": f"{number % 100} is", "max_tokens": 1 + number % 3}
                await client.completions.create(model=server.model, **options)

        async with server.client() as client:
            await asyncio.gather(*(keep_asking(client) for _ in range(16)))

    def memory_after(count):
        asyncio.run(complete(count))
        return sum(process.memory_info().rss for process in (server.process, server.engine()))

    sizes = [memory_after(250) >> 20 for _ in range(5)]
    print("MiB after every 250 requests:", sizes)
    assert sizes[-1] - sizes[0] < 32
    assert_has_not_compiled(server)


@pytest.mark.parametrize("mesh", ["off", "all"])
def test_bfloat16_picks_tokens_that_float32_finds_likely(mesh, benchmark, tokenizer, tmp_path):
    questions = [benchmark.question(number) for number in range(4)]
    variables = mesh_variables(mesh) if mesh != "off" else {}
    with start(benchmark, tmp_path, *SMALL_BATCHES, "--dtype", "bfloat16", **variables) as server:
        programs = server.programs()
        answers = at_once(server, *map(whole, questions))
        assert server.programs() == programs
    model = AutoModelForCausalLM.from_pretrained(benchmark.MODEL, dtype=torch.float32)
    for messages, answer in zip(questions, answers, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(prompt + tokenizer.encode(answer))
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, tokens[len(prompt) :, None])[:, 0]
        # Near the best logits, bfloat16 has steps of 1/8.
        assert len(chosen) == TOKENS and (logits.amax(1) - chosen).max() < 0.5


def test_a_mesh_gives_the_cpus_answers(benchmark, expected, tmp_path):
    options = *SMALL_BATCHES, "--dtype", "float32"
    with start(benchmark, tmp_path, *options, **mesh_variables("data=2,model=2")) as server:
        answers = at_once(server, *(whole(messages) for messages, _ in expected[:4]))
    assert answers == [answer for _, answer in expected[:4]]


def test_the_server_also_works_without_continuous_batching(benchmark, expected, tmp_path):
    messages, answer = expected[0]
    with start(benchmark, tmp_path, "--dtype", "float32") as server:
        assert "".join(*at_once(server, streamed(messages))) == answer


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENTS = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
# For each architecture: changes to its configuration, and whether paged attention serves it.
ARCHITECTURES = {
    "llama": ({}, True),
    "qwen3": ({}, True),
    "mistral": (tiny.SLIDING, True),
    "phi3": ({}, True),
    "granite": ({"attention_multiplier": 0.1}, True),
    "qwen3_moe": (EXPERTS, True),
    "gemma2": (tiny.ALTERNATING, False),
    "deepseek_v3": (LATENTS, False),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_generate_batch_gives_the_cpus_tokens(kind):
    changes, is_paged = ARCHITECTURES[kind]
    for seed in range(3):
        model, requests = tiny.decoder(kind, seed, **changes), tiny.prompts(7, seed, longest=60)
        engine = {"max_batch_tokens": 32, "num_blocks": 48}
        results = model.generate_batch(requests, **tiny.configs(**engine)).values()
        with tiny.serving(model, **engine) as manager:
            for ours, theirs in zip(tiny.answers(manager, requests), results, strict=True):
                assert ours.error is None and ours.generated_tokens == theirs.generated_tokens
                tiny.assert_near(ours.logprobs, torch.tensor(theirs.logprobs))
            assert tiny.cache_of(manager).layers.is_paged == is_paged
