"""Sparse gradients and sparse matrices, against the CPU."""

import copy
import io
import random
import re

import pytest
import torch
from torch import nn

from support import assert_matches_cpu, buckets, counted, fallback, new_programs, on_both_devices
from torch_tpu import _C

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:torch.quantize_per_tensor")

OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 0.05),
    "SparseAdam": lambda weights: torch.optim.SparseAdam(weights, 0.05),
}
TABLES = {
    "Embedding": lambda: nn.Embedding(20, 4, sparse=True, padding_idx=0),
    "sum": lambda: nn.EmbeddingBag(20, 4, sparse=True, mode="sum"),
    "mean": lambda: nn.EmbeddingBag(20, 4, sparse=True, mode="mean", padding_idx=0),
}


def train_table(optimizer_name, steps, rows=20):
    def run(table, device):
        optimizer, draw = OPTIMIZERS[optimizer_name](table.parameters()), random.Random(0)
        for _ in range(steps):
            ids = torch.tensor(draw.choices(range(rows), k=12)).view(3, 4).to(device)
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            assert table.weight.grad.is_sparse
            optimizer.step()
        return table.weight

    return run


def matrix(rows=5, columns=6, dtype=torch.float32):
    return (torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.4)).to(dtype)


def dense(x):
    return x.to_dense()


@pytest.mark.parametrize(
    ("table", "optimizer"),
    [("Embedding", name) for name in OPTIMIZERS] + [("sum", "Adagrad"), ("mean", "SparseAdam")],
)
def test_a_table_trains_on_sparse_gradients(table, optimizer):
    torch.testing.assert_close(*on_both_devices(train_table(optimizer, 3), TABLES[table]()))


def test_a_table_trains_under_poisoned_padding():
    with buckets("poisoned"):
        torch.testing.assert_close(*on_both_devices(train_table("Adagrad", 3), TABLES["sum"]()))


def test_a_bfloat16_table_trains():
    table = TABLES["Embedding"]().bfloat16()
    ours, theirs = on_both_devices(train_table("SGD", 2), table)
    # The CPU rounds after each repeated row, and so may be one step of bfloat16 away.
    torch.testing.assert_close(ours, theirs, atol=2**-7, rtol=2**-7)


@pytest.mark.alone
def test_changing_numbers_of_touched_rows_stop_compiling():
    table = nn.Embedding(60, 4, sparse=True).tpu()
    optimizer, draw, programs = OPTIMIZERS["SparseAdam"](table.parameters()), random.Random(0), []
    for _ in range(24):
        optimizer.zero_grad()
        table(torch.tensor(draw.choices(range(60), k=40)).tpu()).sum().backward()
        optimizer.step()
        programs.append(new_programs())
    assert programs[-1] == programs[11]


def test_repeated_rows_of_a_bfloat16_table_are_rounded_once():
    table, rows = torch.ones(3, 2).bfloat16().tpu(), torch.tensor([[2, 0, 2, 2, 2]])
    # Added one at a time, none of these would change a weight.
    table.add_(torch.sparse_coo_tensor(rows, torch.full((5, 2), 2**-9).bfloat16(), (3, 2)).tpu())
    assert table.tolist() == [[1, 1], [1, 1], [1 + 2**-7] * 2]


@pytest.mark.alone
def test_large_tables_are_neither_padded_nor_widened(tmp_path):
    tables = [nn.Embedding(rows, 64, sparse=True).bfloat16().tpu() for rows in (9001, 9500, 11003)]
    optimizer = OPTIMIZERS["Adagrad"](table.weight for table in tables)
    _C.save_programs_in(str(tmp_path))
    looked_up = [table(torch.arange(count).tpu()) for count, table in enumerate(tables, start=5)]
    torch.cat(looked_up).sum().backward()
    optimizer.step()
    torch.tpu.synchronize()
    text = "".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    large = set(re.findall(r"tensor<(\d{4,})x64x(\w+)>", text))
    assert large == {(str(table.num_embeddings), "bf16") for table in tables}


def test_gather_gives_a_sparse_gradient():
    def gradient(x, index):
        x.requires_grad_().gather(1, index, sparse_grad=True).square().sum().backward()
        assert x.grad.is_sparse
        return dense(x.grad)

    assert_matches_cpu(gradient, torch.randn(3, 4), torch.randint(4, (3, 5)))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_matrix_is_built_moved_and_saved(layout):
    original = matrix()
    sparse = original.to_sparse(layout=layout)
    torch.testing.assert_close(original.tpu().to_sparse(layout=layout).cpu(), sparse)
    torch.testing.assert_close(
        dense(copy.deepcopy(sparse.tpu().clone().to_sparse())).cpu(), original
    )
    torch.save(sparse.tpu(), file := io.BytesIO())
    for device in ("tpu", "cpu"):
        file.seek(0)
        loaded = torch.load(file, map_location=device)
        assert loaded.device.type == device
        torch.testing.assert_close(loaded.cpu(), sparse)
    assert "nnz=" in repr(sparse.tpu())


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_products_and_their_gradients(layout):
    def products(adjacency, features):
        adjacency = adjacency.to_sparse(layout=layout)
        features.requires_grad_()
        out = torch.sparse.mm(adjacency, features) + adjacency @ features
        out.square().sum().backward()
        return out, features.grad, adjacency @ features[:, 0], out.T @ adjacency

    assert_matches_cpu(products, matrix(), torch.randn(6, 3))


def test_the_weights_of_edges_get_gradients():
    def gradient(edges, weights, features):
        adjacency = torch.sparse_coo_tensor(edges, weights.requires_grad_(), (5, 5)).coalesce()
        torch.sparse.mm(adjacency, features).square().sum().backward()
        return weights.grad

    assert_matches_cpu(gradient, torch.randint(5, (2, 9)), torch.randn(9), torch.randn(5, 3))


def test_a_bfloat16_product_sums_in_float32():
    adjacency, features = matrix(4, 600, torch.bfloat16), torch.randn(600, 2).bfloat16()
    product = adjacency.to_sparse().tpu() @ features.tpu()
    torch.testing.assert_close(product.cpu(), (adjacency.float() @ features.float()).bfloat16())


def test_arithmetic_keeps_a_matrix_sparse():
    def compute(a, b):
        x, y = a.to_sparse(), b.to_sparse()
        results = [x + y, x - 2 * y, x * b, x / 3, x.t(), x.relu(), x**2, torch.cat([x, y])]
        results += [x.sum(0), b.sparse_mask(x), y.sparse_mask(x)]
        assert all(result.is_sparse for result in results)
        return [*map(dense, results), x.sum(), b + x]

    assert_matches_cpu(compute, matrix(), matrix())


def test_any_other_op_falls_back():
    def compute(a):
        return dense(torch.sparse.softmax(a.to_sparse(), 1))

    with fallback("allow"):
        assert_matches_cpu(compute, matrix())
    assert counted("cpu_fallbacks") == {"aten::_sparse_softmax": 1}


def test_an_op_with_a_composite_kernel_for_dense_tensors_falls_back_too():
    def compute(a, b):
        x, y = a.to_sparse_csr(), b.to_sparse_csr()
        levels = torch.quantize_per_tensor(a, 0.1, 8, torch.quint8)
        results = x + y, x * y, b + x, x.sum(1, keepdim=True), x[1]
        return [*map(dense, results), torch.cat([levels, levels]).dequantize()]

    with fallback("allow"):
        assert_matches_cpu(compute, matrix(), matrix())
    assert set(counted("cpu_fallbacks")) == {"aten::add", "aten::mul", "aten::sum", "aten::cat"}


def test_an_index_outside_the_matrix_raises_and_the_device_lives():
    edges = torch.tensor([[0, 1], [0, 7]]).tpu()
    adjacency = torch.sparse_coo_tensor(edges, torch.ones(2).tpu(), (2, 3), check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match="7"):
        (adjacency @ torch.ones(3, 2).tpu()).cpu()
    assert torch.ones(2).tpu().sum().item() == 2
