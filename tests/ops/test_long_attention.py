"""Attention with more than 1,024 x 1,024 scores in a head, which runs in tiles."""

import pytest
import torch
import torch.nn.functional as F
import tpu_compiler

from support import assert_matches_cpu, new_programs, with_gradients
from torch_tpu import _C


def heads(count, length, width=4):
    return torch.randn(1, count, length, width)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1536, 1536), (1030, 1700), (1700, 1030)])
def test_it_matches_the_cpu(queries, keys, is_causal):
    def attend(*arguments):
        return F.scaled_dot_product_attention(*arguments, is_causal=is_causal, enable_gqa=True)

    arguments = heads(4, queries), heads(2, keys), heads(2, keys, 6)
    assert_matches_cpu(with_gradients(attend), *arguments, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1100, 1200), (1, 2, 1, 1200), (1, 1, 1100, 1)])
def test_a_bias_has_a_gradient_and_may_hide_whole_rows_and_tiles(shape):
    bias = torch.randn(shape)
    if shape[-1] > 1:
        bias[..., :600] = -torch.inf
    if shape[-2] > 1:
        bias[..., 7, :] = -torch.inf
    arguments = heads(2, 1100), heads(2, 1200), heads(2, 1200), bias
    assert_matches_cpu(
        with_gradients(F.scaled_dot_product_attention), *arguments, atol=1e-4, rtol=1e-4
    )


@pytest.mark.usefixtures("no_garbage", "exact_shapes")
@pytest.mark.parametrize(
    ("of_query", "of_keys"),
    [((3000,), (3000,)), ((2, 1, 2, 1500), (2, 1500)), ((2, 60), (1, 100_000))],
)
def test_any_rank_is_tiled_and_so_are_few_queries(of_query, of_keys):
    arguments = [torch.randn(*shape, 2) for shape in (of_query, of_keys, of_keys)]
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    attend = with_gradients(F.scaled_dot_product_attention)
    assert_matches_cpu(attend, *arguments, atol=1e-4, rtol=1e-4)
    all_scores = arguments[0][..., 0].nbytes * of_keys[-1]
    assert torch.tpu.max_memory_reserved() - before < all_scores / 2


def test_dropout_drops_the_same_weights_in_both_passes():
    length = 1100
    query, key = (heads(1, length).requires_grad_() for _ in range(2))
    grad = heads(1, length, length)
    # With these values the result is the weights themselves.
    value = torch.eye(length)[None, None].requires_grad_()
    leaves = query, key, value
    out = F.scaled_dot_product_attention(*(x.tpu() for x in leaves), dropout_p=0.25).cpu()
    is_kept = out[0, 0] > 0
    assert abs(is_kept.float().mean() - 0.75) < 0.002
    assert not is_kept[:512, :512].equal(is_kept[:512, 512:1024])
    assert not is_kept[:512, :512].equal(is_kept[512:1024, :512])

    expected = ((query @ key.mT / 2).softmax(-1) * is_kept / 0.75) @ value
    torch.testing.assert_close(out, expected)
    grads = [torch.autograd.grad(result, leaves, grad) for result in (out, expected)]
    torch.testing.assert_close(*grads)


def test_dropout_works_under_torch_compile():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True)

    x, outcomes = heads(2, 1100).bfloat16(), []
    for function in (attend, torch.compile(attend, fullgraph=True)):
        torch.manual_seed(1)
        outcomes.append(with_gradients(function)(x.tpu()))
    torch.testing.assert_close(*outcomes)


@pytest.mark.alone
def test_lengths_with_as_many_tiles_share_a_program():
    def attend(length):
        x = heads(1, length)
        assert_matches_cpu(F.scaled_dot_product_attention, x, x, x, atol=1e-4, rtol=1e-4)

    for length in (1290, 1400, 1300, 1350):
        attend(length)
    before = new_programs()
    attend(1333)
    assert new_programs() == before


def peak_bytes(length, folder):
    """Returns the peak memory on this plugin, and saves the program in `folder`."""
    leaves = [heads(2, length, 64).tpu().requires_grad_() for _ in range(3)]
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    folder.mkdir()
    _C.save_programs_in(str(folder))
    F.scaled_dot_product_attention(*leaves, is_causal=True).square().sum().backward()
    _C.save_programs_in(None)
    return torch.tpu.max_memory_reserved() - before


@pytest.mark.needs_libtpu
def test_memory_grows_linearly_with_the_length(tmp_path):
    lengths = 4096, 8192
    here = [peak_bytes(length, tmp_path / str(length)) for length in lengths]
    programs = tpu_compiler.analyze_for("v6e", sorted(tmp_path.glob("*/*.mlir")))
    on_a_tpu = [costs["temporary bytes"] + costs["output bytes"] for costs in programs]
    print("bytes here:", here, "and on a v6e:", on_a_tpu)
    for short, long in (here, on_a_tpu):
        assert long < 2.2 * short
        assert long < 8192 * 8192 * 4 / 4
