"""Padding saves compilations, and never changes a result."""

import io
import random

import pytest
import torch
import torch.nn.functional as F
import tpu_compiler
import workloads
from functions import FUNCTIONS
from torch import nn

from forking import fork_python
from support import assert_matches_cpu, buckets, counted, new_programs, with_gradients
from torch_tpu import _C


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_bucket_is_one_program_with_the_values_and_gradients_of_the_cpu(name):
    def run(lengths):
        torch.tpu.reset_metrics()
        for length in lengths:
            assert_matches_cpu(with_gradients(FUNCTIONS[name]), torch.randn(3, length, 6))
        return new_programs()

    run([47, 43, 45, 48])
    assert run([44, 46]) == 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_poison_in_the_padding_reaches_no_result(name):
    with buckets("poisoned"):
        assert_matches_cpu(with_gradients(FUNCTIONS[name]), torch.randn(3, 7, 6))


@pytest.mark.needs_libtpu
def test_every_rule_compiles_for_a_tpu(tmp_path):
    _C.save_programs_in(str(tmp_path))
    with buckets("poisoned"):
        for function in [*FUNCTIONS.values(), F.dropout]:
            with_gradients(function)(torch.randn(3, 9, 6).tpu())[0].cpu()
    _C.save_programs_in(None)
    programs = sorted(tmp_path.iterdir())
    assert len(programs) > len(FUNCTIONS)
    assert tpu_compiler.compile_for("v6e", programs) == [None] * len(programs)


@pytest.mark.parametrize("style", ["greedy", "left-padded"])
def test_generation_with_poison_in_the_padding(style):
    model, reference = workloads.model_pair("llama")
    inputs = workloads.prompts(5, style)
    with buckets("poisoned"):
        result = workloads.generate(model, inputs, 3, style)
    assert torch.equal(result, workloads.generate(reference, inputs, 3, style))


def test_an_infinity_that_no_window_reaches_stays_out_of_the_weight_gradient():
    def gradient(x, weight):
        return torch.autograd.grad(F.conv1d(x, weight.requires_grad_(), stride=3).sum(), weight)

    x = torch.randn(2, 2, 11)
    x[..., -1] = torch.inf
    with buckets("poisoned"):
        assert_matches_cpu(gradient, x, torch.randn(4, 2, 3))


def test_random_draws_are_those_of_exact_shapes():
    def draw():
        torch.manual_seed(3)
        x = torch.ones(3, 7, 4, device="tpu")
        wide = torch.rand(5, 3, dtype=torch.float64, device="tpu")
        draws = F.dropout(x), x.uniform_(), wide, torch.randperm(9, device="tpu")
        return [t.tolist() for t in draws], torch.tpu.get_rng_state().tolist()

    with buckets("off"):
        exact = draw()
    with buckets("poisoned"):
        assert draw() == exact


@pytest.mark.alone
def test_a_padded_tensor_is_like_any_other():
    expected = torch.randn(3, 5, 7).permute(2, 0, 1) * 2
    before = torch.tpu.memory_reserved()
    with buckets("poisoned"):
        x = (expected / 2).to("tpu") * 2
    assert torch.tpu.memory_reserved() - before > x.nbytes == x.untyped_storage().nbytes()
    assert x.stride() == expected.stride()
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    copies = [x, torch.load(file), x.to("tpu:1") + 0, x.view(torch.int32).clone().view(x.dtype)]
    assert all(torch.equal(copy.cpu(), expected) for copy in copies)
    x[1].zero_()
    assert x.sum().item() == pytest.approx((expected.sum() - expected[1].sum()).item(), rel=1e-4)


def test_an_index_into_the_padding_is_out_of_range():
    def pick(length, index):
        return torch.arange(length * 2.0).view(-1, 2).tpu()[torch.tensor([index]).tpu()].tolist()

    assert [pick(length, -1)[0][1] for length in range(17, 22)] == list(range(33, 43, 2))
    with pytest.raises(IndexError, match=r"index 22 is out of bounds .* size 22"):
        pick(22, 22)


@pytest.mark.alone
def test_a_growing_cache_is_updated_in_place():
    row = torch.ones(8, 1, 1024).tpu()
    cache = row.expand(8, 70, 1024).contiguous()
    for _ in range(6):
        torch.tpu.synchronize()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_reserved()
        cache = torch.cat([cache, row], 1)
    torch.tpu.synchronize()
    assert torch.tpu.max_memory_reserved() - before < cache.nbytes // 4
    earlier, cache = cache, torch.cat([cache, row * 2], 1)
    assert (earlier.sum().item(), cache.sum().item()) == (76 * 8192, 78 * 8192)


@pytest.mark.parametrize("name", workloads.MODELS)
@pytest.mark.alone
def test_a_warm_token_is_at_most_four_executions(name):
    model, _ = workloads.model_pair(name)
    inputs = workloads.prompts(20, "greedy")
    workloads.generate(model, inputs, 6, "greedy")
    executions = []
    model.register_forward_hook(lambda *_: executions.append(counted("executions")))
    workloads.generate(model, inputs, 6, "greedy")
    assert executions[-1] - executions[-2] <= 4


@pytest.mark.alone
def test_padding_is_at_most_half_and_less_at_large_extents():
    def waste(length):
        before = torch.tpu.memory_reserved()
        x = torch.ones(length, 3, device="tpu").cos().tanh()
        torch.tpu.synchronize()
        return 1 - x.nbytes / (torch.tpu.memory_reserved() - before)

    torch.tpu.synchronize()
    small, large = [[waste(n) for n in lengths] for lengths in ([9, 17, 65, 129], [513, 4097])]
    assert 0.4 < max(small) < 0.5 and 0 < max(large) < 0.2


@pytest.mark.alone
def test_shapes_that_stop_changing_lose_their_padding():
    def is_padded(length):
        before = torch.tpu.memory_reserved()
        x = torch.ones(length, 3, device="tpu").sin().exp()
        torch.tpu.synchronize()
        return torch.tpu.memory_reserved() - before > x.nbytes + 64

    padded = [is_padded(length) for length in [70, 90, 80] + [85] * 200]
    assert padded[3] and not padded[-1]


@pytest.mark.alone
def test_shapes_that_keep_changing_keep_their_padding():
    for length in random.Random(0).choices(range(9, 129), k=400):
        assert torch.ones(length, 3).tpu().sum().item() == 3 * length
    assert new_programs() <= 3


@pytest.mark.alone
def test_batches_that_were_made_in_advance_share_their_programs():
    table = torch.randn(100, 5)
    batches = [torch.arange(length, device="tpu") % 7 for length in range(70, 90)]
    torch.tpu.synchronize()
    torch.tpu.reset_metrics()
    for ids in batches:
        torch.testing.assert_close(table.tpu()[ids].mean(0).cpu(), table[ids.cpu()].mean(0))
    assert new_programs() <= 3


@pytest.mark.alone
def test_weights_that_were_made_one_by_one_lose_their_padding():
    before, weights = torch.tpu.memory_reserved(), []
    for width in range(33, 40):
        weights.append(torch.ones(width, 3, device="tpu").cumsum(0))
        torch.tpu.synchronize()
    exact = sum(weight.nbytes for weight in weights)
    assert torch.tpu.memory_reserved() - before > 1.3 * exact
    assert torch.cat(weights).sum().item() == sum(3 * n * (n + 1) / 2 for n in range(33, 40))
    assert torch.tpu.memory_reserved() - before < 1.1 * exact


@pytest.mark.alone
def test_an_op_that_needs_exact_shapes_is_cut_out_of_the_program():
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40))).tpu()

    def run(length):
        torch.tpu.reset_metrics()
        x = torch.randn(length, 8)
        with torch.no_grad():
            spectrum = torch.fft.rfft(x.tpu(), dim=0).real.amax(0)
            result = spectrum, layers(spectrum).sum()
        torch.testing.assert_close(result[0].cpu(), torch.fft.rfft(x, dim=0).real.amax(0))
        return new_programs(), counted("executions")

    assert [run(length) for length in range(40, 60, 2)][-1] == (1, 2)


@pytest.mark.alone
def test_changing_a_mask_neither_reads_nor_compiles():
    def step(x, mask, labels):
        x[mask] = 0.5
        x = torch.where(mask, x, -x).masked_fill(~mask, 2)
        return F.cross_entropy(x, labels.masked_fill(mask[:, 0], -100), reduction="sum")

    cases = [(torch.randn(6, 4), torch.rand(6, 4) < p, torch.arange(6) % 4) for p in (0.2, 0.7, 0)]
    assert_matches_cpu(step, *cases[0])
    for case in cases[1:]:
        arguments = [tensor.tpu() for tensor in case]
        torch.tpu.reset_metrics()
        loss = step(*arguments)
        assert counted("bytes_to_host") == counted("executions") == 0
        torch.testing.assert_close(loss.cpu(), step(*case))
    for case in cases:
        torch.tpu.reset_metrics()
        assert_matches_cpu(step, *case)
        assert new_programs() == 0


@pytest.mark.parametrize(("word", "compilations"), [("off", 8), (" FALSE ", 8), ("1", 3)])
def test_the_variable_turns_buckets_off(word, compilations):
    code = """
        import torch, torch_tpu
        assert [torch.ones(n).tpu().sum().item() for n in range(20, 28)] == list(range(20, 28))
        print(torch.tpu.metrics()["compilations"])
    """
    assert int(fork_python(code, TORCH_TPU_BUCKETS=word).stdout) == compilations


def attend_to_pixels(images):
    pixels = images.sin().flatten(2).transpose(1, 2)[:, None].contiguous()
    # The attention is then a program of its own, which cannot see the height and the width.
    pixels.cpu()
    return F.scaled_dot_product_attention(pixels, pixels, pixels)


@pytest.mark.alone
def test_a_dimension_that_an_earlier_program_has_merged_gets_an_affordable_bucket():
    for height, width in [(9, 10), (11, 13), (12, 9), (14, 15), (13, 12)]:
        assert_matches_cpu(attend_to_pixels, torch.randn(1, 2, height, width))
    # With 128 x 128 pixels, the scores alone would take a GiB.
    assert torch.tpu.max_memory_reserved() < 32 << 20
    assert new_programs() < 10
