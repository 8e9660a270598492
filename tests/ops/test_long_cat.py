"""`cat` and `stack` of many tensors, which are recorded in groups."""

import random

import pytest
import torch

from support import assert_matches_cpu, buckets, counted, hidden, new_programs, to, with_gradients

COUNT = 131


def collected(parts):
    """Returns copies on the device, each from a program of its own, as a loop's results are."""
    results = []
    for part in parts:
        results.append(part.tpu() * 1)
        torch.tpu.synchronize()
    return results


@pytest.mark.parametrize(
    "rejoin",
    [
        lambda x: torch.stack(x.unbind()[::-1], -1),
        lambda x: torch.cat(x.t().split(3, 1), 1),
        lambda x: torch.stack([x[0]] * 40 + list(x[::2])),
    ],
)
def test_views_of_one_tensor_and_their_gradients(rejoin):
    assert_matches_cpu(with_gradients(rejoin), torch.randn(COUNT, 2))


def test_overlapping_windows_are_one_op_however_many():
    def windows(x):
        return torch.stack([x[i : i + 3] for i in range(len(x) - 2)])

    assert_matches_cpu(windows, torch.randn(COUNT).bfloat16())
    short, long = (torch.tpu.export_stablehlo(windows, torch.ones(n)) for n in (50, 500))
    assert short.count("\n") == long.count("\n")


def test_thousands_of_parts_are_joined_a_few_at_a_time():
    text = torch.tpu.export_stablehlo(lambda *parts: torch.cat(parts), list(torch.ones(4200, 1)))
    joins = [line for line in text.splitlines() if "stablehlo.concatenate" in line]
    assert max(line.count("%") - 1 for line in joins) == 32


def test_ragged_parts_with_poison_in_the_padding():
    parts = [torch.randn(3, random.choice([0, 4, 4, 4, 4, 4, 4, 4, 5])) for _ in range(160)]
    with buckets("poisoned"):
        assert_matches_cpu(lambda parts: torch.cat(parts, 1), [torch.empty(0), *parts])


def test_every_part_is_promoted_straight_to_the_dtype_of_the_result():
    parts = [torch.tensor([70_001]), *torch.randn(COUNT, 1).half(), torch.empty(0).double()]
    assert_matches_cpu(torch.cat, parts, rtol=0, atol=0)


@pytest.mark.parametrize("last", [torch.channels_last, torch.contiguous_format])
def test_strides_are_those_of_the_cpu(last):
    def strides(device):
        part = torch.ones(1, 2, 3, 3, device=device)
        parts = [part.contiguous(memory_format=torch.channels_last) for _ in range(COUNT)]
        parts.append(part.contiguous(memory_format=last))
        out = torch.empty(0, device=device)
        return torch.cat(parts).stride(), torch.cat(parts, 1, out=out).stride()

    assert strides("tpu") == strides("cpu")


def test_out_may_be_a_view_of_another_dtype():
    def fill(parts, out):
        torch.cat(parts, out=out[:, 1])
        return out

    parts = list(torch.randn(COUNT, 1).half())
    assert_matches_cpu(fill, parts, torch.zeros(COUNT, 2))
    with pytest.raises(RuntimeError, match="can't be cast"):
        fill(*to("tpu", (parts, torch.zeros(COUNT, 2).long())))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.cat([x] * COUNT + [x[:, :1]]),
        lambda x: torch.cat([x] * COUNT, 2),
        lambda x: torch.cat([x[:1]] * COUNT, out=x),
    ],
)
def test_errors_are_those_of_the_cpu(call):
    def error_on(device):
        with pytest.raises((RuntimeError, IndexError)) as raised:
            call(torch.ones(COUNT, 2, device=device))
        return raised.type, str(raised.value)

    assert error_on("tpu") == error_on("cpu")


@pytest.mark.alone
def test_a_list_that_grows_stops_compiling():
    losses = list(torch.randn(60).bfloat16())
    on_device = collected(losses)

    def run(lengths):
        torch.tpu.reset_metrics()
        for length in lengths:
            assert torch.stack(on_device[:length]).cpu().equal(torch.stack(losses[:length]))
        return new_programs()

    run(range(40, 44))
    assert run(range(44, 61)) == 0


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.alone
def test_collected_parts_of_changing_sizes_share_programs(dim):
    def run(count):
        sizes = [random.randint(9, 15) for _ in range(count)]
        parts = [torch.randn(size, 3).movedim(0, dim).contiguous().half() for size in sizes]
        on_device = collected(parts)
        torch.tpu.reset_metrics()
        assert torch.cat(on_device, dim).cpu().equal(torch.cat(parts, dim))
        return new_programs()

    for count in (62, 57, 60, 58):
        run(count)
    assert run(59) == 0


def test_a_list_from_one_program_takes_one_launch(exact_shapes):
    parts = to("tpu", list(torch.randn(COUNT, 2)))
    torch.stack(parts).cpu()
    assert counted("executions") == 1


def test_a_failed_part_fails_the_whole_result():
    parts = collected(torch.ones(40, 1))
    parts[20] = parts[0][hidden([5])]
    for _ in range(2):
        joined = torch.cat(parts)
        for _ in range(2):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                joined.cpu()
