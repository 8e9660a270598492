"""The parts of real traffic that have rules of their own: sampling, and mixtures of experts."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, counted, new_programs, with_gradients

EXPERTS = 4


@pytest.mark.alone
def test_a_sampler_compiles_once_for_all_the_ops_before_it():
    def sample(scores):
        top = scores.topk(1).values
        return scores.masked_fill(scores < top, -torch.inf).softmax(-1).multinomial(1)

    scores, bias = torch.randn(2, 2, 4096)
    for model in torch.add, torch.mul:
        torch.tpu.reset_metrics()
        tokens = sample(model(scores.tpu(), bias.tpu())).cpu()
        assert torch.equal(tokens, model(scores, bias).argmax(-1, keepdim=True))
    assert (new_programs(), counted("executions")) == (1, 2)


@pytest.mark.alone
def test_shifted_labels_stay_in_the_bucket_of_their_tokens():
    def loss(scores, labels):
        return F.cross_entropy(scores, F.pad(labels, (0, 1), value=-100)[0, 1:])

    for length in 50, 90, 70, 128:
        torch.tpu.reset_metrics()
        assert_matches_cpu(loss, torch.randn(length, 5), torch.randint(5, (1, length)))
    assert new_programs() == 0


def count_by_step(function, lengths, dtype, **tolerances):
    """`function` takes tokens, the expert of each, and the experts' weights."""
    weights, counts = torch.randn(EXPERTS, 16, 16).to(dtype) / 4, []
    for length in lengths:
        torch.tpu.reset_metrics()
        # One expert gets no tokens.
        chosen = (torch.arange(length) % (EXPERTS - 1) + random.randrange(EXPERTS)) % EXPERTS
        x = torch.randn(length, 16).to(dtype)
        assert_matches_cpu(with_gradients(function), x, chosen, weights, **tolerances)
        counts.append(new_programs())
    return counts


def grouped(x, chosen, weights):
    ends = (chosen[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0).int()
    return torch._grouped_mm(x[chosen.argsort(stable=True)], weights, ends)


def one_by_one(x, chosen, weights):
    result = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        (rows,) = torch.where(chosen == expert)
        result.index_add_(0, rows, x[rows] @ weights[expert])
    return result


@pytest.mark.parametrize("function", [grouped, one_by_one])
def test_experts_stop_compiling(function):
    lengths = random.sample(range(33, 128), 12)
    assert not any(count_by_step(function, lengths, torch.float32, atol=1e-4, rtol=1e-4)[6:])


@pytest.mark.mesh("data=2", small=True)
def test_grouped_experts_in_bfloat16_on_a_mesh():
    lengths = random.sample(range(33, 128), 6)
    assert not any(count_by_step(grouped, lengths, torch.bfloat16, atol=0.05, rtol=0.02)[3:])
