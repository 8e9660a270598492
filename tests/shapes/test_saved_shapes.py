"""The disk cache keeps which dimensions are dynamic, so that a later process starts padded."""

import os

import pytest
import torch
import torch.distributed as dist

from forking import fork, fork_ranks
from support import counted, new_programs


def run(shapes, width=6):
    """Grows a cache for each shape. Returns the counts of compilations and of programs."""
    weight = torch.randn(width, width)
    weights = {device: weight.to(device) for device in ("cpu", "tpu")}

    def grown(x, device):
        cache = (x.to(device) @ weights[device]).tanh()
        means = [cache.mean().item()]
        for _ in range(3):
            cache = torch.cat([cache, cache.softmax(1).amax(1, keepdim=True)], 1)
            means.append(cache.mean().item())
        return means

    for shape in shapes:
        x = torch.randn(*shape, width)
        assert grown(x, "tpu") == pytest.approx(grown(x, "cpu"), abs=1e-5)
    return counted("compilations"), new_programs()


FIRST = [(3, 20), (5, 41), (2, 33), (7, 90)]
OTHER = [(4, 57), (8, 12), (6, 101)]


def test_a_second_process_compiles_nothing_for_the_same_shapes_or_for_others(tmp_path):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path}
    compilations, _ = fork(run, FIRST, **cache).value
    assert fork(run, FIRST, **cache).value == (0, compilations)
    for shapes in OTHER, FIRST[1:]:
        assert fork(run, shapes, **cache).value == (0, 2)
    assert fork(run, OTHER, **cache, TORCH_TPU_CACHE_SHAPES="off").value[0] > 0


def test_models_of_other_widths_keep_their_own_shapes(tmp_path):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path}
    first, second = (fork(run, FIRST, width, **cache).value for width in (6, 10))
    assert first == second
    assert [fork(run, OTHER, width, **cache).value for width in (6, 10)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda _: b"", lambda text: text.replace(b" 1", b" 9")]
)
def test_a_damaged_entry_is_a_miss_and_is_written_anew(tmp_path, damage):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path}
    fork(run, FIRST, **cache)
    for entry in (tmp_path / "shapes").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert fork(run, OTHER, **cache).value[1] > 2
    assert fork(run, [(2, 77)], **cache).value == (0, 2)


def sum_deterministically(lengths):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    return [torch.randn(length, 50).tpu().sum().item() for length in lengths]


def test_deterministic_mode_gives_the_same_bits_whatever_ran_before(tmp_path):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path}
    fork(sum_deterministically, [300, 200, 500, 400], **cache)
    lengths = [333, 222, 555]
    after_another_job = fork(sum_deterministically, lengths, **cache).value
    assert after_another_job == fork(sum_deterministically, lengths).value


def reduce_ragged_rows(folders, lengths):
    """Each rank has a cache of its own, as on hosts of their own. Returns its compilations."""
    os.environ["TORCH_TPU_CACHE_DIR"] = str(folders[int(os.environ["RANK"])])
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    for length in lengths:
        rows = torch.arange(length * 3.0).view(length, 3)
        total = (rows.tpu() + dist.get_rank()).sin()
        dist.all_reduce(total)
        expected = (rows.sin() + (rows + 1).sin()).softmax(0)
        torch.testing.assert_close(total.softmax(0).cpu(), expected)
    dist.destroy_process_group()
    return counted("compilations")


def test_a_rank_with_a_warm_cache_works_with_one_that_has_none(tmp_path):
    def job(names, lengths):
        folders = [tmp_path / name for name in names]
        ranks = fork_ranks(2, reduce_ragged_rows, folders, lengths, TORCH_TPU_CACHE_SHAPES="on")
        return [rank.value for rank in ranks]

    job(["shared", "shared"], [30, 20, 50, 40])
    warm, cold = job(["shared", "empty"], [60, 25, 45, 35])
    assert warm < cold
