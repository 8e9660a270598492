"""Functions and models under torch.compile give the results of eager code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._higher_order_ops import while_loop
from torch.utils.checkpoint import checkpoint

from forking import fork_python
from support import (
    OUR_WARNINGS_FAIL,
    counted,
    fallback,
    new_programs,
    ops_called_from_python,
    to,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)


def assert_compiled_matches_cpu(function, *calls, wrap=lambda f: f, **options):
    compiled = torch.compile(function, **{"backend": "tpu", "fullgraph": True} | options)
    for arguments in calls:
        actual, expected = (
            wrap(compiled)(*to("tpu", arguments)),
            wrap(function)(*to("cpu", arguments)),
        )
        torch.testing.assert_close(to("cpu", actual), to("cpu", expected))


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tpu"},
        {},
        {"backend": "inductor", "mode": "reduce-overhead"},
        {"backend": "tpu", "mode": "max-autotune", "fullgraph": True},
    ],
    ids=str,
)
@pytest.mark.usefixtures("exact_shapes")
def test_a_graph_is_one_execution_and_runs_no_python_per_op(options):
    compiled = torch.compile(lambda x: (x @ x).softmax(0).t().sum(1), **options)
    x = torch.eye(3).tpu()
    compiled(x)
    torch.tpu.reset_metrics()
    with ops_called_from_python() as called:
        result = compiled(x)
    assert counted("executions") == counted("cache_hits") == 1 and not called
    torch.testing.assert_close(result.cpu(), torch.ones(3))


def test_graphs_on_the_cpu_still_go_to_inductor():
    counters.clear()
    assert torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist() == [3, 3]
    assert counters["inductor"]


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.usefixtures("exact_shapes")
def test_training_with_a_compiled_optimizer_step(optimizer_class):
    def train(device, prepare):
        model = encoder().to(device)
        optimizer = optimizer_class(model.parameters(), lr=1e-3)
        forward, step, losses = prepare(model), prepare(optimizer.step), []
        for x in torch.randn(5, 2, 5, 16):
            torch.tpu.reset_metrics()
            losses.append(forward(x.to(device))[..., 0].square().mean())
            losses[-1].backward()
            step()
            optimizer.zero_grad()
        return to("cpu", losses)

    losses = train("tpu", torch.compile)
    assert new_programs() == 0
    torch.testing.assert_close(losses, train("cpu", lambda f: f))


def test_batch_norm_updates_its_statistics_in_channels_last():
    def run(device, prepare):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        prepare(model)(torch.randn(2, 3, 6, 6).to(device))[0].sum().backward()
        return to("cpu", (model.state_dict(), [p.grad for p in model.parameters()]))

    torch.testing.assert_close(run("tpu", torch.compile), run("cpu", lambda f: f))


def test_inputs_are_mutated_and_outputs_alias_them():
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return x[0], y.t(), z, z[:, 1], z.expand(2, 3, 3)

    def then_write(function):
        def run(x, y):
            outputs = function(x, y)
            for alias in outputs[:4]:
                alias += 1
            return x, y, outputs

        return run

    assert_compiled_matches_cpu(function, (torch.randn(3, 3), torch.randn(3, 3)), wrap=then_write)


def test_inputs_that_share_a_storage():
    def function(a, b):
        a.add_(1)
        return b * 2

    def overlapping(function):
        return lambda x: (function(x[1:4], x[2:]), x)

    assert_compiled_matches_cpu(function, (torch.randn(6),), wrap=overlapping)


@pytest.mark.usefixtures("exact_shapes")
def test_inputs_at_any_offset_share_a_program():
    compiled, data = torch.compile(lambda x: x.add_(1).sum()), torch.arange(20.0).tpu()
    assert compiled(data[0:4]).item() == 10
    torch.tpu.reset_metrics()
    assert compiled(data[7:11]).item() == 38 and counted("cache_hits") == 1
    assert data[6:12].tolist() == [6, 8, 9, 10, 11, 11]


@pytest.mark.usefixtures("exact_shapes")
def test_a_cache_is_updated_in_place():
    cache, row = torch.zeros(1024, 256).tpu(), torch.ones(1, 256).tpu()
    write = torch.compile(lambda cache, at: cache.index_copy_(0, at, row).sum())
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    assert [write(cache, torch.tensor([at]).tpu()).item() for at in (3, 5)] == [256, 512]
    assert torch.tpu.max_memory_reserved() - before < cache.nbytes // 2


def test_random_numbers_are_new_at_every_call_and_follow_the_seed():
    compiled, x = torch.compile(lambda x: x + torch.rand_like(x)), torch.zeros(64).tpu()
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)


def test_checkpointing_with_dropout():
    compiled = torch.compile(
        lambda x: checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=False), fullgraph=True
    )
    x = torch.randn(64).tpu().requires_grad_()
    y = compiled(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


def test_graph_breaks():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y[y < 0] * y.max().item()

    calls = (torch.rand(4),), (-torch.rand(4),)
    assert_compiled_matches_cpu(function, *calls, wrap=with_gradients, fullgraph=False)


@pytest.mark.parametrize("dynamic", [True, None])
def test_dynamic_shapes(dynamic):
    def function(x, scale):
        heads = x.view(1, x.size(0), 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return torch.cat([mixed.flatten(), x[1:, 0]]) * scale / len(x)

    calls = [(torch.randn(length, 8), length / 4) for length in (3, 5, 6)]
    assert_compiled_matches_cpu(function, *calls, wrap=with_gradients, dynamic=dynamic)


@pytest.mark.usefixtures("exact_shapes")
def test_cond_reads_nothing_on_the_host():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x, (x,))

    assert_compiled_matches_cpu(function, (torch.rand(3),), (-torch.rand(3),), wrap=with_gradients)
    x = torch.ones(3).tpu()
    torch.tpu.reset_metrics()
    torch.compile(function)(x)
    assert (counted("executions"), counted("bytes_to_host")) == (1, 0)


@pytest.mark.usefixtures("exact_shapes")
def test_while_loop_is_one_execution_and_checks_its_indices():
    @torch.compile(fullgraph=True)
    def steps_to_zero(links, at):
        def follow(at, count):
            return links[at], count + 1

        return while_loop(lambda at, _: at.sum() != 0, follow, (at, torch.zeros_like(at)))[1]

    start = torch.tensor([3]).tpu()
    assert steps_to_zero(torch.tensor([0, 0, 1, 2]).tpu(), start).item() == 3
    assert counted("executions") == 1
    with pytest.raises(RuntimeError, match="while_loop: a bad index or value reached index"):
        steps_to_zero(torch.tensor([0, 0, 9, 9]).tpu(), start).item()


def test_a_factorization_checks_its_status_between_two_programs():
    compiled, x = torch.compile(lambda x: torch.linalg.inv(x + x).exp()), torch.eye(2).tpu()
    torch.testing.assert_close(compiled(x).cpu(), (torch.eye(2) / 2).exp())
    with ops_called_from_python() as called:
        compiled(x)
    assert called <= {"aten::_linalg_check_errors"}
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(x * 0).cpu()


def test_a_graph_on_another_device_or_on_two():
    compiled, x = (
        torch.compile(lambda x, to: (x + torch.ones(2, device=x.device)).to(to) * 2),
        torch.ones(2, device="tpu:1"),
    )
    for device in map(torch.device, ("tpu:1", "tpu:0")):
        result = compiled(x, device)
        assert result.device == device and result.tolist() == [4, 4]


def test_a_graph_with_a_fallback_runs_op_by_op_and_says_so():
    compiled = torch.compile(lambda x: torch.linalg.eigvals(x + x))
    with fallback("allow"), pytest.warns(UserWarning, match="op by op.*linalg_eig"):
        assert compiled(torch.eye(2).tpu()).tolist() == [2, 2]


def test_a_second_process_compiles_nothing(tmp_path):
    code = """
        import torch, torch_tpu
        model = torch.nn.Linear(4, 4).to("tpu")
        torch.compile(model)(torch.ones(4).tpu()).sum().backward()
        print(torch.tpu.metrics()["compilations"])
    """
    first, second = (int(fork_python(code, TORCH_TPU_CACHE_DIR=tmp_path).stdout) for _ in range(2))
    assert first > 0 and second == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_negative_constants_compare_as_signed(dtype):
    def fold(x):
        a, b = (torch.full((), number, dtype=dtype, device=x.device) for number in (-7, 2))
        return x + torch.stack([a < b, a >= b, a // b, a % b, a.sign()])

    assert torch.compile(fold)(torch.zeros(5).tpu()).tolist() == [1, 0, -4, 1, -1]
