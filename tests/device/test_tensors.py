"""Dtypes, copies, views, and the ways that tensors are stored."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import assert_matches_cpu, run_python, with_gradients
from torch_tpu import _C

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
GRID = torch.arange(24.0).view(2, 3, 4)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_converts_to_every_other(dtype):
    x = torch.tensor([0, 1, 2.5, 100]).to(dtype)
    assert_matches_cpu(lambda x: [(x + x).to(other) for other in DTYPES], x, rtol=0, atol=0)


def test_copies_convert_and_broadcast_in_both_directions():
    x = torch.zeros(2, 3, 4, dtype=torch.int32, device="tpu")
    x[:, 1:].copy_(GRID[0, 1:])
    host = torch.zeros(4, 3, 2, dtype=torch.float64)
    host.permute(2, 1, 0).copy_(x)
    assert host[:, :, 1].t().tolist() == [[0] * 4, [4, 5, 6, 7], [8, 9, 10, 11]]


def test_write_through_a_view_reaches_its_base():
    assert_matches_cpu(lambda x: x[1, :, ::2].t().mul_(2)._base, GRID)


def test_views_of_another_dtype_share_the_bits():
    def program(x):
        x.view(torch.int32)[0] += 1
        torch.view_as_complex(x.view(-1, 2))[6:].conj().mul_(2j)
        return x, x.view(torch.uint8)

    assert_matches_cpu(program, GRID, rtol=0, atol=0)


def test_a_clone_is_not_changed_by_an_update_in_place():
    x = torch.ones(4).to("tpu")
    for step in range(3):
        before = x.clone()
        x += 1
        assert (before[0].item(), x[0].item()) == (step + 1, step + 2)


def test_strides_and_memory_formats_are_kept():
    image = torch.rand(2, 3, 4, 5).to("tpu", memory_format=torch.channels_last)
    assert image.stride() == (image * 2).stride() == image.cpu().stride() == (60, 1, 15, 3)


def test_resizing_keeps_what_fits():
    x = torch.arange(4.0, device="tpu")
    assert x.resize_(6)[:4].tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="does not fit in its storage"):
        x + 1


def test_autograd_through_views_and_updates_in_place():
    def function(x):
        y = x * 2
        y[0].transpose(0, 1)[1:].sin_()
        return y.sum(1)

    assert_matches_cpu(with_gradients(function), GRID)


def test_checkpointing_replays_dropout():
    x = torch.ones(64, device="tpu", requires_grad=True)
    y = checkpoint(nn.Dropout(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_tied_weights_survive_moving():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    for device in ("tpu", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight and weight.device.type == device


def test_printing():
    assert repr(torch.tensor([1.5, 2], device="tpu")) == "tensor([1.5000, 2.0000], device='tpu:0')"
    assert "..." in repr(torch.zeros(100, 100, device="tpu"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_duplicates_are_independent(duplicate):
    x = GRID.to("tpu")[1].t() + 0
    twin = duplicate(x)
    x.zero_()
    assert twin.is_tpu and twin.tolist() == GRID[1].t().tolist()


def test_saved_tensors_share_storage_and_load_without_the_package(tmp_path):
    x = GRID.to("tpu:1").bfloat16() + 1
    torch.save({"x": x, "row": x[1, 2]}, tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt")
    loaded["row"].zero_()
    assert loaded["x"].device == x.device and loaded["x"][1, 1:, 0].tolist() == [17, 0]
    run_python(f"""
        import sys, torch
        loaded = torch.load("{tmp_path}/saved.pt", map_location="cpu")
        assert loaded["row"].tolist() == [21, 22, 23, 24] and "torch_tpu" not in sys.modules
    """)


def test_threads_share_a_device():
    totals = {}

    def count(step):
        x = torch.zeros(4, device="tpu")
        for _ in range(20):
            x = (x + step).cpu().to("tpu")
        totals[step] = x[0].item()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {1: 20, 2: 40, 3: 60}


def test_a_lazy_clone_keeps_its_geometry_and_is_a_copy():
    def program(x):
        clone = x[1].t()._lazy_clone().add_(1)
        return x, clone, clone.stride(), clone.storage_offset()

    assert_matches_cpu(program, GRID)


def test_a_tensor_that_is_listed_twice_is_updated_twice():
    def program(x, found, scale):
        torch._amp_foreach_non_finite_check_and_unscale_([x, x[0], x], found, scale)
        torch._foreach_add_([x, x], 1)
        return x, found

    assert_matches_cpu(program, GRID, torch.zeros(1), torch.tensor([0.5]))


def test_one_float64_view_leaves_the_other_bytes_as_bytes(tmp_path):
    """A TPU keeps only some bits of a float64, so other bytes must never be held as float64."""
    packed = torch.tensor([0, 2**62 + 12345]).view(torch.uint8).to("tpu")
    assert (packed[:8].view(torch.float64) + 1).item() == 1
    _C.forget_executables()
    _C.save_programs_in(str(tmp_path))
    try:
        assert (packed[8:].view(torch.int64) + 1).item() == 2**62 + 12346
    finally:
        _C.save_programs_in(None)
    (program,) = tmp_path.iterdir()
    assert "f64" not in program.read_text()


def test_an_index_may_be_on_the_cpu():
    def program(x):
        index = torch.tensor([1])
        return x.index_fill(0, index, -1.0), x.index_select(1, index), x.index_fill_(2, index, 7)

    assert_matches_cpu(program, GRID)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_with_gradients_raises_instead_of_ending_the_process():
    parts = [torch.ones(length, device="tpu", requires_grad=True) for length in (2, 3)]
    with pytest.raises(NotImplementedError, match="nested"):
        torch.nested.as_nested_tensor(parts).cumsum(1)


@pytest.mark.parametrize(
    "divide",
    [
        lambda x: x / 41,
        lambda x: x / x[:, :1],
        lambda x: x / torch.full_like(x, 3),
        lambda x: torch.div(x, 41, rounding_mode="trunc"),
        lambda x: x.mean(1),
    ],
)
def test_a_division_by_a_broadcast_value_is_exact(divide):
    """Newer releases of XLA would multiply by the reciprocal instead."""
    assert_matches_cpu(divide, 41 * torch.arange(1.0, 1001).view(40, 25), rtol=0, atol=0)
