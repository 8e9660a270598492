"""A bad index costs what it costs on the CPU: one exception, and no damage."""

import copy
import threading
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from support import buckets, counted, hidden, mode, new_programs, run_python

LOOKUPS = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_put": lambda x, i: x.index_put((i,), x[:1]),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "label": lambda x, i: F.cross_entropy(x[:1], i),
    "slice_scatter": lambda x, i: x.slice_scatter(x[i], end=1),
    "padding": lambda x, i: F.pad(x[i], (1, 1)),
}
# The CPU's type of exception for index_select and index_add depends on the shapes. The shapes below
# make it raise an IndexError, which the device always raises.
ALL_LOOKUPS = LOOKUPS | {
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x[0].index_add(0, i, x[0, :1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:1], "amax"),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[0, :1]),
    "scatter": lambda x, i: x.scatter(0, i[None], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "embedding with a norm": lambda x, i: F.embedding(i, x, max_norm=1.0),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "embedding_bag of sums": lambda x, i: F.embedding_bag(i[None], x, mode="sum"),
    "embedding_bag of maxima": lambda x, i: F.embedding_bag(i[None], x, mode="max"),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:1], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :1], i[None], 2),
}
# The ways that models and collators derive indices and labels from [2, 4] ids and a mask.
DERIVATIONS = {
    "as it is": lambda ids, mask: ids,
    "sliced": lambda ids, mask: ids[:, 1:].contiguous(),
    "strided": lambda ids, mask: ids.t()[1::2],
    "padded and shifted": lambda ids, mask: F.pad(ids, (0, 1), value=-100)[..., 1:],
    "cropped": lambda ids, mask: F.pad(ids, (-1, 2)),
    "rolled": lambda ids, mask: ids.roll(1, 1).flip(0),
    "masked": lambda ids, mask: ids.masked_fill(~mask, -100),
    "masked out": lambda ids, mask: ids.masked_fill(mask, -100),
    "chosen": lambda ids, mask: torch.where(mask, ids, ids % 3),
    "selected": lambda ids, mask: ids[mask],
    "assigned": lambda ids, mask: ids.clone().index_put_((ids[:1, 0] % 2,), ids[0] // 2),
    "shuffled": lambda ids, mask: ids[ids[:, 0] % 2],
    "narrowed": lambda ids, mask: (ids * 32).to(torch.int8).long(),
    "joined": lambda ids, mask: torch.cat([ids[:, 2:], ids[:, :1] - 1], 1),
    "positions": lambda ids, mask: mask.cumsum(1) + torch.arange(4, device=ids.device),
}


def raises(function):
    try:
        function()
    except IndexError:
        return True
    return False


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_uploaded_index_raises_at_the_call(lookup):
    x, index = torch.ones(3, 3).to("tpu"), torch.tensor([7]).to("tpu")
    with pytest.raises((IndexError, RuntimeError), match="7 is out of bounds"):
        lookup(x, index)
    assert counted("executions") == 0


@pytest.mark.parametrize("lookup", ALL_LOOKUPS.values(), ids=ALL_LOOKUPS)
def test_a_bad_index_raises_the_cpus_type_of_exception(lookup):
    def exception_on(device):
        with pytest.raises((IndexError, RuntimeError)) as raised:
            lookup(torch.ones(3, 3).to(device), torch.tensor([7]).to(device))
        return raised.type

    assert exception_on("tpu") is exception_on("cpu")


@pytest.mark.parametrize("derive", DERIVATIONS.values(), ids=DERIVATIONS)
def test_labels_that_follow_from_uploads_raise_just_where_the_cpus_do(derive):
    def fails(device, ids, mask):
        labels = derive(ids.to(device), mask.to(device)).flatten()
        logits = torch.zeros(len(labels), 6, device=device)
        return raises(lambda: F.cross_entropy(logits, labels))

    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    for _ in range(24):
        ids = torch.randint(8, (2, 4)) % torch.randint(1, 9, ())
        mask = mask.roll(1)
        assert fails("tpu", ids, mask) == fails("cpu", ids, mask)


def test_a_compiled_graph_raises_at_its_call():
    lookup = torch.compile(lambda table, ids: F.embedding(ids[1:] + 1, table).sum())
    table = torch.ones(5, 2).to("tpu")
    assert lookup(table, torch.tensor([9, 3]).to("tpu")).item() == 2
    with pytest.raises(IndexError, match="index 5"):
        lookup(table, torch.tensor([0, 4]).to("tpu"))


def test_an_index_is_known_after_loading_and_on_another_device(tmp_path):
    torch.save(torch.tensor([0, 7]).to("tpu"), tmp_path / "ids.pt")
    ids = torch.load(tmp_path / "ids.pt")
    assert raises(lambda: torch.ones(3, device="tpu")[ids])
    assert raises(lambda: torch.ones(3, device="tpu:1")[(ids + 1).to("tpu:1")])


@pytest.mark.parametrize("name", ["fused", "per_op"])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_error_on_the_device_is_raised_at_every_read_of_its_values_alone(lookup, name):
    with mode(name):
        x = torch.ones(3, 3).to("tpu")
        result = lookup(x, hidden([7]))
        derived, unrelated = result + 1, x + 1
        assert unrelated.sum().item() == 18
        for value in (result, derived, result, result * 2):
            with pytest.raises((IndexError, RuntimeError), match=r"7 is out of bounds.*blocking"):
                value.cpu()
        assert result.fill_(2).sum().item() == 2 * result.numel()


def test_blocking_mode_raises_at_the_line():
    with mode("blocking"), pytest.raises(IndexError, match="index -4"):
        torch.ones(3, device="tpu")[hidden([-4])]


def test_synchronizing_raises_an_error_that_nothing_has_read():
    torch.ones(3, device="tpu")[hidden([3])]
    assert raises(torch.tpu.synchronize)
    torch.tpu.synchronize()


UPDATES = {
    "add_": lambda x, bad, index: x.add_(bad),
    "copy_": lambda x, bad, index: x.copy_(x * bad),
    "out": lambda x, bad, index: torch.mul(x.clone(), bad, out=x),
    "a slice": lambda x, bad, index: x[1:2].copy_(bad),
    "setitem": lambda x, bad, index: x.__setitem__(index + 9, 5.0),
    "index_add_": lambda x, bad, index: x.index_add_(0, index * 0, x[:1] * bad),
    "a list": lambda x, bad, index: torch._foreach_mul_([x], [bad.expand(x.shape)]),
    "compiled": torch.compile(lambda x, bad, index: x.index_copy_(0, index * 0, x[:1] * bad).sum()),
}


@pytest.mark.parametrize("found", ["in the same program", "in an earlier one", "under padding"])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_that_follows_from_an_error_does_not_happen(update, found):
    with buckets("poisoned" if found == "under padding" else "on"):
        # This tensor is large enough to be donated.
        x = torch.ones(3, 1 << 14, dtype=torch.bfloat16).to("tpu")
        index = hidden([3])
        bad = x[:, 0][index] + 1
        x.add_(1)
        if found == "in an earlier one":
            assert index.item() == 3
        update(x, bad, index)
        follows = x.sum()
        assert raises(x.cpu)
        assert x.cpu().unique().tolist() == [2] and raises(follows.item)
        assert x.mul_(2).cpu().unique().tolist() == [4]
        with suppress(IndexError):
            torch.tpu.synchronize()


def test_leaving_out_an_update_is_reported_even_if_its_cause_was():
    total, bad = torch.ones(1).to("tpu"), torch.ones(3).to("tpu")[hidden([3])]
    assert raises(bad.item)
    total += bad
    assert raises(total.item) and total.item() == 1


@pytest.mark.alone
def test_a_cache_with_a_checked_position_is_written_in_place():
    cache = torch.zeros(1024, 1024).to("tpu")
    for position in range(3):
        torch.tpu.synchronize()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_reserved()
        cache.index_copy_(0, hidden([position]), torch.ones(1, 1024, device="tpu"))
        torch.tpu.synchronize()
        assert torch.tpu.max_memory_reserved() - before < cache.nbytes // 2
    assert cache.sum().item() == 3 * 1024


def test_another_thread_is_not_blamed():
    table, answers = torch.arange(5.0).to("tpu"), []
    table[hidden([9])] = 1

    def serve():
        answers.append((table + 1).sum().item())
        torch.tpu.synchronize()
        answers.append(table.tolist())

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
    assert answers == [15, [0, 1, 2, 3, 4]] and raises(table.cpu)


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, lr=0.1),
    "SGD": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
}


@pytest.mark.parametrize("closure", [False, True], ids=["plain", "closure"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("host_knows", [True, False], ids=["host", "device"])
def test_training_skips_bad_batches_as_on_the_cpu(host_knows, optimizer, closure):
    start = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    batches = [[9, 0], [1, 2, 3], [3, 99], [0, 4, 1, 1], [77, 2, 0], [4, 1, 0, 2, 2]]

    def train(device):
        model, skipped = copy.deepcopy(start).to(device), 0
        step = optimizer(model.parameters())
        for tokens in batches:
            ids = torch.tensor(tokens).to(device) if host_knows else hidden(tokens, device)

            def backward(ids=ids):
                model(ids).square().mean().backward()

            try:
                step.step(backward if closure else backward())
                step.zero_grad()
            except IndexError:
                skipped += 1
        return skipped, model.state_dict(), step.state_dict()["state"]

    assert_close(train("tpu"), train("cpu"), check_device=False)


def test_a_bad_index_that_both_passes_meet_is_one_error():
    weight = torch.ones(3, device="tpu", requires_grad=True)
    assert raises(weight[hidden([5])].sum().backward)
    torch.tpu.synchronize()


@pytest.mark.alone
def test_good_batches_with_checks_on_the_device_stop_compiling():
    model = nn.Embedding(5, 4).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        torch.tpu.reset_metrics()
        optimizer.zero_grad()
        for _ in range(2):
            model(hidden([step % 5])).sum().backward()
        optimizer.step()
        assert step < 2 or new_programs() == 0


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("raise SystemExit(3)", 3)])
def test_an_error_that_nobody_read_is_reported_at_exit(ending, status):
    code = f"""
import torch, torch_tpu
torch.ones(3, device="tpu")[torch.tensor([7.0], device="tpu").long()]
print("last words", end="")
{ending}
"""
    process = run_python(code, status)
    assert process.stdout == "last words"
    assert "index 7 is out of bounds" in process.stderr
