"""The parts of real traffic that have rules of their own: sampling, and mixtures of experts."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, counted, new_programs, with_gradients

EXPERTS = 8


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
        # Some experts get no tokens, and the others get ten or more.
        busy = torch.randperm(EXPERTS)[: 3 + len(counts) % 3]
        picks = torch.randint(len(busy), (length - 10 * len(busy),))
        chosen = torch.cat([busy.repeat(10), busy[picks]])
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


def by_counts(x, chosen, weights):
    parts = x[chosen.argsort(stable=True)].split(chosen.bincount(minlength=EXPERTS).tolist())
    return torch.cat([part @ weights[expert] for expert, part in enumerate(parts) if len(part)])


def by_ends(x, chosen, weights):
    order, result = chosen.argsort(stable=True), torch.zeros_like(x)
    ends = chosen.bincount(minlength=EXPERTS).cumsum(0).tolist()
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if start < end:
            rows = order[start:end]
            result.index_add_(0, rows, x[rows] @ weights[expert])
    return result


@pytest.mark.parametrize("function", [grouped, one_by_one, by_counts, by_ends])
def test_experts_stop_compiling(function):
    lengths = random.sample(range(60, 128), 12)
    assert not any(count_by_step(function, lengths, torch.float32, atol=1e-4, rtol=1e-4)[6:])


@pytest.mark.mesh("data=2", small=True)
@pytest.mark.parametrize("function", [grouped, by_counts])
def test_experts_in_bfloat16_on_a_mesh(function):
    lengths = random.sample(range(60, 128), 6)
    assert not any(count_by_step(function, lengths, torch.bfloat16, atol=0.05, rtol=0.02)[3:])


def test_a_failed_expert_spoils_the_joined_result():
    x, table = torch.ones(9, 2).tpu(), torch.ones(3, 2).tpu()
    parts = x.split(torch.tensor([2, 3, 4]).tpu().tolist())
    rows = (x.sum() * torch.tensor([0, 1, 0]).tpu()).long()
    joined = torch.cat([part + table[row[None]] for part, row in zip(parts, rows, strict=True)])
    with pytest.raises(IndexError, match="18"):
        joined.cpu()


@pytest.mark.alone
def test_labels_that_were_read_do_not_divide_a_loop_over_rows():
    torch.tensor([0, 1, 1, 0, 1, 1]).tpu().tolist()
    torch.tpu.reset_metrics()
    assert sum(row.cos() for row in torch.zeros(4, 3).tpu()).tolist() == [4, 4, 4]
    assert counted("executions") == 1


@pytest.mark.alone
def test_a_short_prompt_shares_the_program_of_longer_ones():
    table = torch.randn(9, 4)
    for length in 50, 90, 70, 5:
        torch.tpu.reset_metrics()
        assert_matches_cpu(F.embedding, torch.randint(9, (1, length)), table)
    assert new_programs() == 0
