"""A block of ops that repeats is compiled once, and gives the CPU's results."""

import copy
import math
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import assert_matches_cpu, buckets, counted, hidden, mode, new_programs, to
from tiny_models import tiny_decoder
from torch_tpu import _C


@contextmanager
def compiled_text(folder):
    """Yields a list that gets the length of the text of each program that the block needs."""
    lengths = []
    folder.mkdir()
    torch.tpu.synchronize()
    _C.forget_executables()
    _C.save_programs_in(str(folder))
    try:
        yield lengths
        torch.tpu.synchronize()
    finally:
        _C.save_programs_in(None)
    lengths.extend(path.stat().st_size for path in folder.iterdir())


def train(model, device, lengths, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    source, losses = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = torch.randint(64, (2, length), generator=source).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    # Reading the loss does not wait for the optimizer, whose programs are counted too.
    torch.tpu.synchronize()
    return torch.tensor(losses)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.usefixtures("exact_shapes")
def test_a_deeper_model_needs_no_further_programs(kind):
    # Gemma 2 alternates between sliding and full attention, and GPT-2 slices one product in three.
    changes = {"sliding_window": 4} if kind == "gemma2" else {}
    shallow, deep = (tiny_decoder(kind, num_hidden_layers=n, **changes) for n in (12, 36))
    expected = train(copy.deepcopy(deep), "cpu", [8, 8])
    train(shallow.to("tpu"), "tpu", [8, 8])
    torch.tpu.reset_metrics()
    torch.testing.assert_close(train(deep.to("tpu"), "tpu", [8, 8]), expected)
    # What is left over from the blocks that make and update the optimizer's state may differ.
    assert new_programs() <= 4


@pytest.mark.alone
def test_a_deep_model_trains_in_bfloat16_on_changing_lengths():
    model = tiny_decoder(num_hidden_layers=26).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lengths = [9, 13, 11, 15, 10, 14, 12]
    expected = train(copy.deepcopy(model), "cpu", lengths, autocast=True)
    on_device = copy.deepcopy(model).to("tpu")
    torch.testing.assert_close(train(on_device, "tpu", lengths, True), expected, rtol=2e-3, atol=0)
    torch.tpu.reset_metrics()
    train(on_device, "tpu", [10, 15, 12], autocast=True)
    assert new_programs() == 0


def test_a_deep_model_generates_the_tokens_of_the_cpu():
    model = tiny_decoder(num_hidden_layers=28, eos_token_id=None, pad_token_id=0)
    prompt = torch.randint(1, 64, (2, 5))
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    actual = model.to("tpu").generate(prompt.to("tpu"), max_new_tokens=8, do_sample=False)
    assert actual.tolist() == expected.tolist()


def fill(count):
    def run(v):
        out = v.new_zeros(400, 8)
        for i in range(count):
            out[i] = v * i
        return out

    return run


def integrate(count):
    def run(x):
        for _ in range(10 * count):
            x = x - 0.001 * x.sin()
        return x

    return run


def recur(count):
    def run(v):
        steps = (v * torch.linspace(0, 1, 400).to(v)[:, None]).detach().requires_grad_()
        weight, state = torch.outer(v, v).requires_grad_(), v
        for i in range(count):
            state = (steps[i] + state @ weight).tanh()
        return torch.autograd.grad(state.sum(), [steps, weight])

    return run


@pytest.mark.parametrize("loop", [fill, integrate, recur])
@pytest.mark.alone
def test_a_loop_whose_count_changes_stops_compiling(loop):
    v = torch.linspace(-0.3, 0.3, 8)
    for count in (150, 151, 163, 207):
        assert_matches_cpu(loop(count), v, rtol=1e-4, atol=1e-5)
    torch.tpu.reset_metrics()
    for count in (333, 170, 399, 252, 288):
        assert_matches_cpu(loop(count), v, rtol=1e-4, atol=1e-5)
    assert new_programs() <= 3


@pytest.mark.usefixtures("exact_shapes")
def test_layers_with_stochastic_depth_share_their_programs(tmp_path):
    x = torch.ones(4096).to("tpu")
    with compiled_text(tmp_path / "programs") as lengths:
        for layer in range(100):
            x = x / x.amax() * torch.empty_like(x).bernoulli_(1 - layer / 5000)
    assert x.mean().item() == pytest.approx(math.prod(1 - i / 5000 for i in range(100)), abs=0.04)
    assert len(lengths) <= 4 and counted("executions") > 10


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
@pytest.mark.alone
def test_an_optimizer_compiles_no_more_for_more_parameters(tmp_path, options):
    def step_twice(device, count):
        torch.manual_seed(0)
        weights = [torch.randn(3 + i % 2, 4).to(device).requires_grad_() for i in range(count)]
        optimizer = torch.optim.AdamW(weights, **options)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            optimizer.step()
        return weights

    with compiled_text(tmp_path / "few") as few:
        step_twice("tpu", 120)
    with compiled_text(tmp_path / "many") as many:
        weights = step_twice("tpu", 900)
    assert sum(many) < 1.5 * sum(few)
    torch.testing.assert_close(to("cpu", weights), to("cpu", step_twice("cpu", 900)))


@pytest.mark.usefixtures("exact_shapes")
def test_an_optimizers_second_step_is_the_program_of_its_first():
    weight = torch.ones(3, 5, 7).to("tpu").requires_grad_()
    optimizer = torch.optim.Adam([weight])
    for _ in range(2):
        weight.grad = torch.ones(3, 5, 7).to("tpu")
        # The first step's update could otherwise be launched late, and count towards the second.
        torch.tpu.synchronize()
        torch.tpu.reset_metrics()
        optimizer.step()
    assert new_programs() == 0 and counted("executions") == 1


@pytest.mark.alone
def test_the_states_of_many_optimizers_are_not_padded():
    for width in (130, 270, 400, 530):
        weight = torch.ones(width, 3, 2, 1).to("tpu").requires_grad_()
        optimizer = torch.optim.Adam([weight])
        with buckets("off"):
            weight.grad = weight.detach() * 2
            torch.tpu.synchronize()
        before = torch.tpu.memory_reserved()
        optimizer.step()
        torch.tpu.synchronize()
        # The rest is the runtime scalars.
        assert torch.tpu.memory_reserved() - before < 2 * weight.nbytes + 100


class Stack(nn.Module):
    """Layers whose values stay small whole numbers, so that they are exact in 16 bits."""

    def __init__(self, depth, drops=False):
        super().__init__()
        self.drops = drops
        self.weights = nn.ParameterList(torch.randint(2, (4, 4)).float() for _ in range(depth))
        self.caches = nn.ParameterList(torch.zeros(6, 4) for _ in range(depth)).requires_grad_(
            False
        )

    def layer(self, x, weight, cache, slot):
        if self.drops:
            x = F.dropout(x, 0.5)
        for _ in range(3):
            x = (x.cumsum(0) % 3 @ weight + x.amax(0)) % 5
        cache.index_copy_(0, slot, x[:1].detach())
        return x

    def forward(self, x, slot):
        for weight, cache in zip(self.weights, self.caches, strict=True):
            x = self.layer(x, weight, cache, slot)
        return x


@pytest.mark.parametrize("compile_mode", [None, "reduce-overhead"])
@pytest.mark.usefixtures("exact_shapes")
def test_a_compiled_graph_is_divided_into_its_layers(tmp_path, compile_mode):
    model, x, slot = Stack(24).bfloat16(), torch.randint(5, (5, 4)).bfloat16(), torch.tensor([2])
    on_device = copy.deepcopy(model).to("tpu")
    # Dynamo would otherwise make dynamic the sizes that differ from an earlier test's.
    torch.compiler.reset()
    with torch.no_grad(), compiled_text(tmp_path / "programs") as lengths:
        actual = torch.compile(on_device, mode=compile_mode)(x.to("tpu"), slot.to("tpu"))
    with torch.no_grad():
        assert actual.cpu().equal(model(x, slot))
    torch.testing.assert_close(to("cpu", on_device.state_dict()), model.state_dict())
    assert len(lengths) <= 5
    assert counted("executions") in (range(12, 27) if compile_mode is None else range(3, 12))


def test_a_divided_graph_draws_and_differentiates_as_eager_code_does():
    model = Stack(12, drops=True).to("tpu")
    compiled, slot = torch.compile(model, dynamic=True), torch.tensor([1]).to("tpu")

    def run(function, x):
        torch.manual_seed(1)
        y = function(x, slot)
        return to("cpu", (y, torch.autograd.grad(y.sum(), model.weights[-1])))

    for length in (5, 7, 6, 8):
        x = torch.randint(5, (length, 4)).float().to("tpu")
        torch.testing.assert_close(run(compiled, x), run(model, x))


@pytest.mark.parametrize("seed", range(4))
def test_random_stacks_with_bad_indices_end_as_on_the_cpu(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.bfloat16, torch.float16])
    model = Stack(rng.randint(12, 70)).to(dtype).requires_grad_(False)
    on_device = copy.deepcopy(model).to("tpu")
    with buckets("poisoned") if seed == 0 else nullcontext():
        for _ in range(5):
            x, slot = torch.randint(5, (rng.randint(2, 8), 4)).to(dtype), rng.randrange(8)
            if slot < 6:
                expected = model(x, torch.tensor([slot]))
                assert on_device(x.to("tpu"), hidden([slot])).cpu().equal(expected)
            else:
                on_device(x.to("tpu"), hidden([slot]))
                with pytest.raises(IndexError):
                    torch.tpu.synchronize()
                while not is_settled():
                    pass
            torch.testing.assert_close(to("cpu", on_device.state_dict()), model.state_dict())


def is_settled():
    """Each layer finds the bad index for itself, and so has an error of its own."""
    try:
        torch.tpu.synchronize()
    except IndexError:
        return False
    return True


@pytest.mark.usefixtures("exact_shapes")
def test_blocks_give_the_bits_of_ops_that_run_one_by_one():
    model = tiny_decoder(num_hidden_layers=9).to("tpu", torch.bfloat16)
    ids = torch.randint(64, (1, 6)).to("tpu")
    with torch.no_grad():
        fused = model(ids).logits.cpu()
        with mode("per_op"):
            assert model(ids).logits.cpu().equal(fused)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.alone
def test_checkpointing_lowers_the_peak(use_reentrant):
    blocks = [nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8)) for _ in range(10)]
    blocks = nn.ModuleList(blocks).to("tpu")

    def peak(call):
        x = torch.randn(2048, 8).to("tpu").requires_grad_()
        torch.tpu.synchronize()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_reserved()
        for block in blocks:
            x = x + call(block, x)
        x.sum().backward()
        torch.tpu.synchronize()
        return torch.tpu.max_memory_reserved() - before

    lean = peak(lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant))
    assert lean < peak(lambda block, x: block(x)) / 2
