"""JAX's splash attention in Pallas's interpreter, against the CPU's attention."""

import functools

import jax
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from support import assert_matches_cpu, to, with_gradients
from torch_tpu import _splash
from torch_tpu.pallas import jax_op


@pytest.fixture
def traced(monkeypatch):
    """Chooses the kernel, and collects the shape of the queries whenever JAX traces it."""
    shapes, kernel = [], _splash.kernel

    def note(query, *others, **options):
        shapes.append(query.shape)
        return kernel(query, *others, **options)

    monkeypatch.setattr(_splash, "kernel", note)
    activate_flash_attention_impl("splash")
    yield shapes
    restore_flash_attention_impl(_raise_warn=False)


def inputs(queries, keys, key_heads=2):
    return torch.randn(2, 2, queries, 16), *torch.randn(2, 2, key_heads, keys, 16)


def test_causal_values_and_gradients_with_grouped_queries(traced):
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_matches_cpu(with_gradients(attend), *inputs(300, 300, key_heads=1))
    assert set(traced) == {(2, 2, 384, 16)}


def test_compiled_values_and_gradients_in_bfloat16(traced):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, scale=0.3)

    narrow = [x.bfloat16() for x in inputs(128, 150)]
    actual = with_gradients(torch.compile(attend, fullgraph=True))(*to("tpu", narrow))
    expected = with_gradients(attend)(*(x.float() for x in narrow))
    torch.testing.assert_close(to("cpu", actual), expected, atol=0.03, rtol=0.02, check_dtype=False)
    assert traced and actual[0].dtype == torch.bfloat16


def test_lengths_within_a_tile_share_a_kernel_in_inference_mode(traced):
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    with torch.inference_mode():
        for queries, keys in [(140, 20), (200, 128)]:
            assert_matches_cpu(attend, *inputs(queries, keys))
    assert len(traced) == 1


def test_other_calls_and_later_ones_get_the_usual_attention(traced):
    attend = F.scaled_dot_product_attention
    assert_matches_cpu(with_gradients(attend), *inputs(4, 128))
    assert_matches_cpu(attend, *inputs(128, 8), torch.randn(128, 8))
    with pytest.raises(RuntimeError, match="must match"):
        attend(*to("tpu", inputs(128, 8, key_heads=3)))
    restore_flash_attention_impl()
    assert_matches_cpu(attend, *inputs(128, 8))
    assert not traced


def test_the_kernels_of_both_passes_lower_for_a_tpu():
    gradients = jax.grad(lambda *arrays: _splash.kernel(*arrays, is_causal=True).sum(), (0, 1, 2))
    op = jax_op(gradients, platform="tpu")
    examples = [*torch.empty(3, 1, 2, 512, 128).bfloat16(), torch.empty(512, dtype=torch.int32)]
    assert torch.tpu.export_stablehlo(op, examples).count("@tpu_custom_call") == 3
