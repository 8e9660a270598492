"""Nested tensors, against the same rows taken one by one on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_matches_cpu, to

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def rows(*trailing, dtype=torch.float32):
    return [torch.randn(length, *trailing, dtype=dtype) for length in (3, 7, 1, 5)]


def jagged(parts):
    return torch.nested.as_nested_tensor(parts, layout=torch.jagged)


def test_a_jagged_batch_passes_through_layers():
    layers = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4), nn.GELU())

    def run(parts):
        model = layers.to(parts[0].device)
        out = model(jagged(parts))
        gradients = torch.autograd.grad(out.values().sin().sum(), list(model.parameters()))
        return out.to_padded_tensor(-1.0), out.mean(dim=1), out.softmax(dim=1).values(), gradients

    assert_matches_cpu(run, rows(8))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_jagged_attention_keeps_the_rows_apart(dtype, is_causal):
    parts = rows(2, 6, dtype=dtype)
    ours = [part.requires_grad_() for part in to("tpu", parts)]
    heads = jagged(ours).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads, heads, is_causal=is_causal)
    out = out.transpose(1, 2).values()
    out.sum().backward()

    expected, exact = [], [part.float().requires_grad_() for part in parts]
    for part in exact:
        heads = part.transpose(0, 1)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=is_causal)
        expected.append(attended.transpose(0, 1))
    torch.cat(expected).sum().backward()
    # Weights and the three parts of a gradient are each rounded to the dtype.
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(
        to("cpu", [out.float(), *(part.grad.float() for part in ours)]),
        [torch.cat(expected), *(part.grad for part in exact)],
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_moves_both_ways(layout):
    parts = rows(4)
    nested = torch.nested.nested_tensor(parts, layout=layout).to("tpu")
    torch.testing.assert_close(to("cpu", list(nested.unbind())), parts)
    torch.testing.assert_close(list(nested.cpu().unbind()), parts)
    padded = nn.utils.rnn.pad_sequence(parts, batch_first=True)
    torch.testing.assert_close(nested.to_padded_tensor(0.0).cpu(), padded)


def test_jagged_attention_with_dropout_is_refused():
    heads = jagged(to("tpu", rows(2, 8))).transpose(1, 2)
    with pytest.raises(ValueError, match="neither a mask nor dropout"):
        F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
