"""Plans, against arithmetic and against JAX.

The planner's own logic is tested with a mock compiler, and again with libtpu where it is installed.
"""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tpu_compiler
from mock_compiler import MockCompiler
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from support import counted, fallback
from tiny_models import tiny_decoder
from torch_tpu import _libraries, _plan
from torch_tpu._plan._compiler import Compiler

WIDTH, DEPTH = 4096, 4
WEIGHTS = DEPTH * WIDTH**2
LIBTPU = pytest.param("libtpu", marks=pytest.mark.needs_libtpu)
only_with_libtpu = pytest.mark.parametrize("compiler", [LIBTPU], indirect=True)
pytestmark = pytest.mark.usefixtures("no_garbage")


@pytest.fixture(autouse=True, params=["mock", LIBTPU])
def compiler(request, monkeypatch):
    if request.param == "mock":
        monkeypatch.setattr(_plan, "Compiler", MockCompiler)
    else:
        monkeypatch.setattr(_libraries, "libtpu", lambda: str(tpu_compiler.LIBTPU))
    return request.param


def mlp(dtype=torch.float32, depth=DEPTH, width=WIDTH, device="tpu"):
    pairs = [(nn.Linear(width, width, False, device, dtype), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*sum(pairs, ()))


def train(model, tokens, steps=1, forward=None):
    optimizer, weight = torch.optim.Adam(model.parameters()), next(model.parameters())
    x = torch.empty(tokens, weight.shape[1], dtype=weight.dtype, device="tpu").normal_()
    for _ in range(steps):
        optimizer.zero_grad()
        (forward or model)(x).square().mean().backward()
        optimizer.step()


def others_bytes():
    """Returns a bound on the bytes that earlier tests left on the device, which a plan counts."""
    return torch.tpu.memory_allocated() + (2 << 20)


def test_the_figures_follow_from_arithmetic_and_bfloat16_halves_the_memory(compiler):
    plans = {}
    for dtype, steps in ((torch.float32, 1), (torch.bfloat16, 2)):
        with torch.tpu.plan("v6e") as plans[dtype]:
            train(mlp(dtype), 256, steps)
    for dtype, plan in plans.items():
        weight_bytes = WEIGHTS * dtype.itemsize
        assert weight_bytes <= plan.weight_bytes <= weight_bytes + others_bytes()
        # The peak holds the weights, their gradients and Adam's two moments.
        assert 4 * weight_bytes <= plan.peak_bytes <= 4.3 * weight_bytes + others_bytes()
        # The first layer's input needs no gradient.
        assert plan.flops == pytest.approx((6 - 2 / DEPTH) * WEIGHTS * 256, rel=0.05)
        # Adam reads four arrays and writes three.
        assert plan.bound == "memory" and plan.min_seconds >= 5 * weight_bytes / 1638e9
        assert plan.largest[0].shape == (WIDTH, WIDTH) and plan.largest[0].count == 4 * DEPTH
        hbm_bytes = MockCompiler.memory_bytes if compiler == "mock" else 31.24 * 2**30
        assert plan.fits and plan.hbm_bytes == pytest.approx(hbm_bytes, rel=1e-3)
        assert json.loads(json.dumps(plan.to_dict()))["peak_bytes"] == plan.peak_bytes
    assert "lower bound" in str(plan)
    assert counted("executions") == counted("compilations") == 0


@only_with_libtpu
def test_a_backward_pass_agrees_with_jax():
    tokens = 16384
    with torch.tpu.plan("v5e") as plan:
        model = mlp(torch.bfloat16)
        model(
            torch.ones(tokens, WIDTH, dtype=torch.bfloat16, device="tpu").normal_()
        ).sum().backward()

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight.T)
        return x.sum()

    x, weight = (jax.ShapeDtypeStruct((rows, WIDTH), jnp.bfloat16) for rows in (tokens, WIDTH))
    traced = jax.jit(jax.grad(loss)).trace([weight] * DEPTH, x)
    with closing(Compiler("v5e:1x1")) as libtpu:
        theirs = libtpu.compile(traced.lower(lowering_platforms=("tpu",)).as_text())
    peak = sum(theirs[f"{part} bytes"] for part in ("argument", "output", "temporary"))
    assert plan.peak_bytes == pytest.approx(peak, rel=0.1, abs=others_bytes())
    assert plan.flops == pytest.approx(theirs["flops"], rel=0.02)
    assert plan.min_seconds == pytest.approx(theirs["optimal_seconds"], rel=0.1)
    assert plan.bound == "compute"


@only_with_libtpu
def test_checkpointing_trades_flops_for_memory():
    def in_stages(model):
        def forward(x):
            for start in range(0, len(model), 8):
                x = checkpoint(model[start : start + 8], x, use_reentrant=False)
            return x

        return forward

    plans = []
    for how in (lambda model: model, in_stages):
        with torch.tpu.plan("v6e") as plan:
            model = mlp(torch.bfloat16, depth=16, width=512)
            train(model, 1 << 17, forward=how(model))
            del model
        plans.append(plan)
    plain, saving = plans
    assert saving.peak_bytes < 0.65 * plain.peak_bytes
    assert saving.flops / plain.flops == pytest.approx(4 / 3, rel=0.08)


def test_a_job_that_does_not_fit_is_an_answer(compiler):
    with torch.tpu.plan("v5e") as plan:
        train(mlp(depth=2, width=32768), 8)
    assert not plan.fits and plan.excess_bytes == plan.peak_bytes - plan.hbm_bytes
    assert plan.peak_bytes == pytest.approx(32 << 30, rel=0.15)
    # The mock gives a program that does not fit its largest array, here 4 GiB, as scratch memory.
    excess = "20." if compiler == "mock" else "1"
    assert plan.flops > 0 and str(plan).startswith(f"Does not fit on one v5e device, by {excess}")


def test_a_program_whose_temporaries_do_not_fit_is_an_answer():
    with torch.tpu.plan("v5e") as plan:
        x = torch.empty(1 << 17, 128, device="tpu").uniform_()
        scores = (x @ x.t()).sort().values.sum(0)
    assert not plan.fits and plan.temporary_bytes >= 4 * len(scores) ** 2


def test_padding_fallbacks_and_reads_are_listed_and_real_tensors_are_kept(compiler):
    real = torch.arange(4.0, device="tpu")
    with torch.tpu.plan("tpu7x") as plan, fallback("allow"):
        assert "tpu7x" in torch.tpu.get_device_name()
        total = torch.tpu.mem_get_info()[1]
        assert total == MockCompiler.memory_bytes if compiler == "mock" else total > 90 << 30
        assert real.mul_(2).sum().item() == 12
        assert torch.arange(5000, device="tpu").diff().eq(1).all()
        narrow = torch.ones(129, 129, 129, device="tpu")
        assert narrow.mean().isfinite()
        torch.linalg.eig(torch.eye(2, device="tpu"))
        with pytest.raises(RuntimeError, match="until its block has ended"):
            _ = plan.fits
    (read,) = plan.made_up_reads
    assert read.tensor == "bool[]" and read.place.startswith(f"{__file__}:")
    assert plan.fallbacks == {"aten::linalg_eig": 1}
    assert plan.most_padded[0].shape == narrow.shape
    assert plan.most_padded[0].bytes - plan.most_padded[0].padding_bytes == narrow.nbytes
    assert real.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match=r"made within torch\.tpu\.plan"):
        narrow.sum().item()


def test_long_attention_counts_every_tile():
    with torch.tpu.plan("v5p") as plan:
        x = torch.ones(1, 8, 4096, 128, dtype=torch.bfloat16, device="tpu")
        attended = F.scaled_dot_product_attention(x, x + 1, x + 2)
    assert plan.flops == pytest.approx(4 * attended.numel() * 4096, rel=0.05)


def test_a_llama_reads_its_true_masks():
    with torch.tpu.plan("v6e") as plan:
        with torch.device("tpu"):
            model = tiny_decoder(vocab_size=1024, hidden_size=256, head_dim=128).train()
        ids = torch.randint(1024, (2, 128)).to("tpu")
        model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    assert plan.made_up_reads == [] and plan.fallbacks == {}


def tensor_parallel(model, mesh):
    return parallelize_module(
        model,
        mesh,
        {
            str(i): RowwiseParallel() if i % 4 else ColwiseParallel()
            for i in range(0, len(model), 2)
        },
    )


def sharded(model, mesh):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize(("split", "share"), [(sharded, 1), (tensor_parallel, 1 / 8)])
def test_a_rank_holds_its_share(split, share):
    with torch.tpu.plan("v6e", world_size=8) as plan:
        dist.init_process_group()
        mesh = init_device_mesh("tpu", (int(os.environ["WORLD_SIZE"]),))
        model = split(mlp(depth=16, width=2048, device="meta"), mesh).to_empty(device="tpu")
        for weight in model.parameters():
            nn.init.ones_(weight)
        train(model, 256)
    weights = 16 * 2048**2
    assert not dist.is_initialized() and "WORLD_SIZE" not in os.environ
    assert 4 * weights / 8 <= plan.weight_bytes <= 4 * weights / 8 + others_bytes()
    # A rank holds an eighth of the weights, gradients and moments, and a few whole layers.
    assert 16 * weights / 8 <= plan.peak_bytes <= 16 * weights / 4 + others_bytes()
    assert plan.flops == pytest.approx(share * (6 - 2 / 16) * weights * 256, rel=0.05)
    if split is sharded:
        # Each weight is gathered for both passes, and its gradient is reduced once.
        sent = {kind.op: kind.bytes / (4 * weights * 7 / 8) for kind in plan.rank_collectives}
        assert sent == {"all_gather": 2, "reduce_scatter": 1}


@pytest.mark.parametrize(
    ("chip", "ranks", "bytes_per_second", "hops"),
    [
        # Two open axes of about 2.83 chips each.
        ("v5e", 8, 2 * 45e9, 2 * (8**0.5 - 1)),
        # A torus of 4 x 4 x 4, and one of 16 x 16.
        ("v5p", 64, 6 * 90e9, 9),
        ("v6e", 256, 4 * 90e9, 30),
    ],
)
def test_ddp_sends_its_gradients_twice_round_a_ring(chip, ranks, bytes_per_second, hops):
    with torch.tpu.plan(chip, world_size=ranks) as plan:
        train(nn.parallel.DistributedDataParallel(mlp(depth=1)), 256)
    # The broadcast of the weights belongs to the set-up.
    (reductions,) = plan.rank_collectives
    assert (reductions.op, reductions.ranks, reductions.count) == ("all_reduce", ranks, 1)
    assert plan.sent_bytes == 2 * 4 * WIDTH**2 * (ranks - 1) / ranks
    seconds = plan.sent_bytes / bytes_per_second + 2 * hops * 1e-6
    assert plan.collective_seconds == pytest.approx(seconds)
    assert plan.seconds_with_overlap == pytest.approx(max(seconds, plan.min_seconds))
    assert plan.seconds_without_overlap == pytest.approx(seconds + plan.min_seconds)
    assert f"all_reduce among {ranks}  x1" in str(plan) and "This assumes" in str(plan)


def test_a_subgroup_uses_one_axis_and_the_figures_are_for_one_step():
    with torch.tpu.plan("v5p", world_size=64) as plan:
        group, model = dist.new_group(list(range(4))), mlp(depth=1, width=1024)

        def forward(x):
            y = model(x)
            dist.all_gather_single(x.new_empty(4 * len(x), 1024), x, group=group)
            dist.all_to_all_single(torch.empty_like(x), x, group=group)
            dist.send(x, 1)
            return y

        train(model, 256, steps=2, forward=forward)
    found = {kind.op: (kind.count, kind.bytes / 2**20) for kind in plan.rank_collectives}
    assert found == {"all_gather": (1, 3), "all_to_all": (1, 0.75), "send": (1, 1)}
    assert plan.collective_seconds == pytest.approx(4.75 * 2**20 / 90e9 + (3 + 3 + 1) * 1e-6)


def compiler_processes():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [int(pid) for pid in children if "_compiler" in Path(f"/proc/{pid}/cmdline").read_text()]


@only_with_libtpu
def test_the_compiler_has_no_network_and_its_crash_is_an_exception():
    with pytest.raises(RuntimeError, match="the TPU compiler died"), torch.tpu.plan("v6e"):
        x = torch.ones(3, device="tpu")
        (child,) = compiler_processes()
        assert Path(f"/proc/{child}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        os.kill(child, signal.SIGKILL)
    assert x.new_ones(2).sum().item() == 2


def test_an_error_in_the_block_ends_the_plan():
    with pytest.raises(ZeroDivisionError), torch.tpu.plan("v6e", world_size=2):
        _ = torch.ones(3, device="tpu").numel() // 0
    assert not compiler_processes() and not dist.is_initialized()
    assert torch.ones(5000, device="tpu").sum().item() == 5000


def test_wrong_requests_say_what_to_do(monkeypatch):
    with pytest.raises(ValueError, match="v5e, v5p, v6e, tpu7x"), torch.tpu.plan("v9"):
        pass
    with pytest.raises(ValueError, match="world_size"), torch.tpu.plan("v6e", world_size=0):
        pass
    monkeypatch.setattr(_plan, "Compiler", Compiler)
    monkeypatch.setattr(_libraries, "libtpu", str)
    with pytest.raises(ImportError, match=r"torch-tpu-pjrt\[tpu\]"), torch.tpu.plan("v6e"):
        pass
