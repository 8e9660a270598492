"""Sparse, nested and low-bit tensors in deep bfloat16 models, with changing shapes and on a mesh.

`make test-tensors` runs these tests.
"""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_processes, on_threads
from strategies import seeded
from torch import nn

from support import buckets, new_programs, to

pytestmark = pytest.mark.whole_lane

ROWS, WIDTH, HEADS, DEPTH = 512, 32, 2, 6
PLACES = [
    pytest.param("one chip", marks=pytest.mark.alone),
    pytest.param("mesh", marks=pytest.mark.mesh("all", small=True)),
]
# Small steps would be lost to rounding, and a tiny `eps` would magnify the rounding of gradients.
OPTIMIZERS = {
    "SGD": lambda tables: torch.optim.SGD(tables, 0.5),
    "Adagrad": lambda tables: torch.optim.Adagrad(tables, 0.5, eps=0.1),
    "SparseAdam": lambda tables: torch.optim.SparseAdam(tables, 0.5, eps=0.1),
}


def relative_error(actual, expected):
    return ((actual.cpu().float() - expected.float()).norm() / expected.float().norm()).item()


def assert_as_close_as_the_cpu(ours, theirs, exact):
    """`ours` and `theirs` are computed in bfloat16, and `exact` on the CPU in float32."""
    allowed = 2 * relative_error(theirs, exact) + torch.finfo(torch.bfloat16).eps
    assert relative_error(ours, exact) < allowed < 0.3


def assert_settles(programs):
    """`programs` has the count so far for each step. Each step has had new shapes."""
    assert programs[-1] == programs[len(programs) * 2 // 3], programs


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ROWS, WIDTH, sparse=True)
        self.items = nn.EmbeddingBag(ROWS, WIDTH, sparse=True, mode="mean")
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, users, items, offsets):
        x = self.users(users) + self.items(items, offsets)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.float().square().mean(1).sum()


def clicks(draw):
    lengths = torch.tensor([draw.randint(2, 5) for _ in range(draw.randint(44, 56))])
    users, items = (draw.choices(range(ROWS), k=k) for k in (len(lengths), int(lengths.sum())))
    return torch.tensor(users), torch.tensor(items), lengths.cumsum(0) - lengths


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_recommender_trains_on_sparse_gradients(name, place):
    original, programs = Recommender().bfloat16(), []

    def change_in_tables(device, dtype):
        model, draw = copy.deepcopy(original).to(device, dtype), random.Random(0)
        tables = [model.users.weight, model.items.weight]
        optimizer, start = OPTIMIZERS[name](tables), torch.cat(tables).detach()
        for _ in range(30):
            model.zero_grad()
            model(*to(device, clicks(draw))).backward()
            assert all(table.grad.is_sparse for table in tables)
            optimizer.step()
            if device == "tpu":
                torch.tpu.synchronize()
                programs.append(new_programs())
        return torch.cat(tables).detach() - start

    ours, exact = change_in_tables("tpu", torch.bfloat16), change_in_tables("cpu", torch.float32)
    assert_as_close_as_the_cpu(ours, change_in_tables("cpu", torch.bfloat16), exact)
    assert_settles(programs)


def check_sparse_ddp():
    original, ranks = seeded(Recommender).bfloat16(), dist.get_world_size()

    def change_in_tables(name, device, dtype):
        model, draw = copy.deepcopy(original).to(device, dtype), random.Random(0)
        tables = [model.users.weight, model.items.weight]
        optimizer, start = OPTIMIZERS[name](tables), torch.cat(tables).detach()
        ddp = nn.parallel.DistributedDataParallel(model) if device == "tpu" else None
        for _ in range(4):
            # Each rank touches another number of rows.
            batches = [clicks(draw) for _ in range(ranks)]
            model.zero_grad()
            if ddp:
                ddp(*to(device, batches[dist.get_rank()])).backward()
            else:
                (sum(model(*batch) for batch in batches) / ranks).backward()
            assert all(table.grad.is_sparse for table in tables)
            optimizer.step()
        return torch.cat(tables).detach() - start

    runs = ("tpu", torch.bfloat16), ("cpu", torch.bfloat16), ("cpu", torch.float32)
    for name in OPTIMIZERS:
        assert_as_close_as_the_cpu(*(change_in_tables(name, *run) for run in runs))


@pytest.mark.parametrize("on_ranks", [on_processes, on_threads])
def test_a_recommender_trains_with_ddp(on_ranks):
    on_ranks(2, check_sparse_ddp)


class Layer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout, self.norm = dropout, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).split(WIDTH, -1)
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        return x + F.gelu(self.out(attended.transpose(1, 2).flatten(2)))


def sentences(draw):
    return [torch.randn(draw.randint(18, 30), WIDTH).bfloat16() for _ in range(8)]


def run_jagged(model, rows):
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return model(
        torch.nested.nested_tensor_from_jagged(torch.cat(rows).tpu(), offsets.tpu())
    ).values()


def with_all_gradients(model, out):
    grads = torch.autograd.grad(out.float().square().sum(), list(model.parameters()))
    return out.detach().cpu(), torch.cat([grad.cpu().flatten() for grad in grads])


@pytest.mark.parametrize("place", PLACES)
def test_an_encoder_trains_on_jagged_batches(place):
    theirs = nn.Sequential(*(Layer() for _ in range(DEPTH))).bfloat16()
    ours, exact = copy.deepcopy(theirs).tpu(), copy.deepcopy(theirs).float()
    draw, programs = random.Random(0), []

    def row_by_row(model, rows, dtype):
        return with_all_gradients(model, torch.cat([model(row[None].to(dtype))[0] for row in rows]))

    for _ in range(18):
        rows = sentences(draw)
        references = (
            row_by_row(theirs, rows, torch.bfloat16),
            row_by_row(exact, rows, torch.float32),
        )
        for results in zip(
            with_all_gradients(ours, run_jagged(ours, rows)), *references, strict=True
        ):
            assert_as_close_as_the_cpu(*results)
        programs.append(new_programs())
    assert_settles(programs)


@pytest.mark.parametrize("place", PLACES)
def test_a_seed_fixes_jagged_dropout_with_padding_and_in_compiled_code(place):
    model, rows = Layer(dropout=0.5).tpu(), [row.float() for row in sentences(random.Random(0))]

    def outcome(run, bucket_mode):
        torch.manual_seed(1)
        with buckets(bucket_mode):
            return with_all_gradients(model, run_jagged(run, rows))

    expected = outcome(model, "off")
    assert not with_all_gradients(model, run_jagged(model, rows))[0].allclose(expected[0])
    for found in (outcome(model, "poisoned"), outcome(torch.compile(model), "off")):
        assert max(map(relative_error, found, expected)) < 1e-5


def low_bit_layer(kind):
    """Returns a product with packed weights on the device, and those weights in float32."""
    width, group = 256, 32
    if kind == "int4":
        levels = torch.randint(16, (width, width), dtype=torch.uint8)
        grid = (torch.randn(width // group, width, 2) / 128).bfloat16()
        scales, zeros = grid.float().repeat_interleave(group, 0).permute(2, 1, 0)
        packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).tpu(), 8)
        operands = packed, group, grid.tpu()
        return lambda x: torch._weight_int4pack_mm(x, *operands), (levels - 8.0) * scales + zeros
    scales = (torch.rand(width, 1) / 1024).bfloat16().float()
    levels = torch.randint(-128, 128, (width, width), dtype=torch.int8)
    if kind == "int8":
        operands = levels.tpu(), scales[:, 0].bfloat16().tpu()
        return lambda x: torch._weight_int8pack_mm(x, *operands), levels * scales
    levels = levels.to(torch.float8_e4m3fn)
    weight, by_column = levels.tpu().T, scales.tpu().T

    def multiply(x):
        by_row = x.new_ones(len(x), 1).float()
        return torch._scaled_mm(x.to(levels.dtype), weight, by_row, by_column, out_dtype=x.dtype)

    return multiply, levels.float() * scales


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["int4", "int8", "float8"])
def test_a_deep_model_runs_on_low_bit_weights(kind, place):
    products, weights = zip(*(low_bit_layer(kind) for _ in range(DEPTH)), strict=True)
    draw, programs = random.Random(0), []

    def on_the_cpu(x):
        for weight in weights:
            narrow = x.to(torch.float8_e4m3fn).to(x.dtype) if kind == "float8" else x
            x = x + (narrow @ weight.T.to(x.dtype)).tanh()
        return x

    for _ in range(18):
        given = torch.randn(draw.randint(34, 62), 256).bfloat16()
        x = given.tpu()
        for multiply in products:
            x = x + multiply(x).tanh()
        assert_as_close_as_the_cpu(x, on_the_cpu(given), on_the_cpu(given.float()))
        programs.append(new_programs())
    assert_settles(programs)
