"""Nested tensors, against the same rows taken one by one on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_matches_cpu, counted, fallback, to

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


def test_jagged_attention_drops_the_same_weights_in_both_passes():
    # Short and long rows have tiles of different sizes.
    lengths = [70, 300, 70]
    queries = [torch.randn(length, 2, 4).requires_grad_() for length in lengths]
    # With these values the result is the weights themselves.
    values = [
        torch.eye(length, 300)[:, None].repeat(1, 2, 1).requires_grad_() for length in lengths
    ]
    offsets = torch.tensor([0, *lengths]).cumsum(0).tpu()
    query, value = (
        torch.nested.nested_tensor_from_jagged(torch.cat(parts).tpu(), offsets).transpose(1, 2)
        for parts in (queries, values)
    )
    out = F.scaled_dot_product_attention(query, query, value, dropout_p=0.25)
    out = out.transpose(1, 2).values().cpu()

    kept = [(row[..., : len(row)] > 0).transpose(0, 1) for row in out.split(lengths)]
    assert kept[1].float().mean().item() == pytest.approx(0.75, abs=0.005)
    corners = [kept[0][0], kept[0][1], kept[2][0], kept[0][0, :, 64:], kept[0][0, 64:]]
    assert len({str(corner[:6, :6]) for corner in corners}) == len(corners)

    def attend(query, value, is_kept):
        query, value = query.transpose(0, 1), value.transpose(0, 1)
        return (((query @ query.mT / 2).softmax(-1) * is_kept / 0.75) @ value).transpose(0, 1)

    expected, grad = torch.cat([*map(attend, queries, values, kept)]), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    grads = [torch.autograd.grad(result, queries + values, grad) for result in (out, expected)]
    torch.testing.assert_close(*grads)


def test_a_strided_batch_trains_on_the_device():
    def run(parts, weight):
        out = F.silu(F.linear(torch.nested.as_nested_tensor(parts), weight.requires_grad_()))
        padded = (out * out).to_padded_tensor(0.0)
        return padded, torch.autograd.grad(padded.sum(), weight)

    with fallback("allow"):
        assert_matches_cpu(run, rows(4), torch.randn(3, 4))
    assert set(counted("cpu_fallbacks")) <= {"aten::_nested_from_padded"}


@pytest.mark.parametrize("view", [lambda x: x.transpose(1, 2), lambda x: x.chunk(2, -1)[1]])
def test_a_strided_view_moves_computes_and_falls_back(view):
    def run(parts):
        x = view(torch.nested.as_nested_tensor(parts))
        return [result.unbind() for result in (x.cpu(), x + x, x.softmax(1), x @ x.mT)]

    with fallback("allow"):
        assert_matches_cpu(run, rows(4))
    assert set(counted("cpu_fallbacks")) == {"aten::_softmax", "aten::matmul"}


def test_attention_on_a_strided_batch_falls_back():
    def attend(parts):
        x = torch.nested.as_nested_tensor(parts)
        return F.scaled_dot_product_attention(x, x, x).unbind()

    with fallback("allow"):
        assert_matches_cpu(attend, rows(4))
