"""Ranks that agree: their collectives have to be fused, and their programs have to be reused."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collectives import assert_equal, data
from strategies import (
    BATCH,
    VOCAB,
    WIDTH,
    Block,
    backward,
    language_model,
    line_mesh,
    new_optimizer,
    seeded,
    sharded,
    share,
    tensor_parallel,
    text_batch,
    unmixed_optimizer,
    whole,
)
from torch import nn
from torch.distributed import get_rank, get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from support import counted, new_programs
from torch_tpu import _C

WARM_STEPS = 3
# A rank that the machine starves is asked to cut its step, so a few steps are tried.
TRIALS = 4


def step_of(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = backward(model, *batch)
        optimizer.step()
        return loss.item()

    return step


def cost_of(step, batch):
    """Returns the reasons for which a step was not fused, its meetings and its launches."""
    meetings, launches = counted("host_meetings"), counted("executions")
    with torch.tpu.explain() as report:
        step(batch)
    reasons = [entry.detail for entry in report.entries if entry.kind == "unfused"]
    return reasons, counted("host_meetings") - meetings, counted("executions") - launches


def warm_cost_of(model, batch, optimizer_of):
    step = step_of(model, optimizer_of(model))
    for _ in range(WARM_STEPS):
        step(batch)
    return min(cost_of(step, batch) for _ in range(TRIALS))


def assert_is_fused(model, batch, optimizer_of=new_optimizer, wrap_alone=lambda model: model):
    *_, launches_alone = warm_cost_of(wrap_alone(language_model().tpu()), batch, optimizer_of)
    collectives = counted("collectives")
    reasons, meetings, launches = warm_cost_of(model, batch, optimizer_of)
    assert counted("collectives") > collectives
    assert not reasons, reasons
    assert 1 <= meetings <= 2
    assert launches <= 1.5 * launches_alone, (launches, launches_alone)


def on_device(batch):
    return [tensor.tpu() for tensor in batch]


def check_ddp():
    assert_is_fused(DDP(language_model().tpu(), bucket_cap_mb=0.002), share(text_batch(0)))


def called_in(program):
    """Returns the functions that the program's main function calls."""
    main, *functions = program.split("func.func private ")
    called = set(re.findall(r"callee = (@\w+)", main))
    return "".join(function for function in functions if function.partition("(")[0] in called)


def check_ddp_joins_its_buckets_without_updating_them():
    for as_views in (False, True):
        model = language_model().tpu()
        ddp = DDP(model, bucket_cap_mb=0.003, gradient_as_bucket_view=as_views)
        step = step_of(ddp, new_optimizer(model))
        for _ in range(WARM_STEPS):
            step(share(text_batch(0)))
        # The shapes are new, so that the whole step is compiled once more.
        with TemporaryDirectory() as folder:
            _C.save_programs_in(folder)
            step([tensor[: 2 + as_views] for tensor in share(text_batch(0))])
            _C.save_programs_in(None)
            text = "".join(called_in(path.read_text()) for path in Path(folder).glob("*.mlir"))
        assert "all_reduce" in text and "concatenate" in text
        assert "dynamic_update_slice" not in text


def check_fsdp():
    assert_is_fused(sharded(language_model().tpu()), share(text_batch(0)))


def check_tensor_parallelism():
    assert_is_fused(tensor_parallel(line_mesh()), on_device(text_batch(0)), unmixed_optimizer)


EAGER = [
    check_ddp,
    check_ddp_joins_its_buckets_without_updating_them,
    check_fsdp,
    check_tensor_parallelism,
]


def fsdp_with_tensor_parallelism():
    """Needs four ranks."""
    mesh = init_device_mesh("tpu", (2, 2), mesh_dim_names=("data", "model"))
    model = sharded(tensor_parallel(mesh["model"], by_sequence=True), mesh=mesh["data"])
    assert_is_fused(model, share(text_batch(0), mesh["data"]))


def check_compiled_ddp():
    model = DDP(torch.compile(language_model().tpu()))
    assert_is_fused(model, share(text_batch(0)), wrap_alone=torch.compile)


def with_compiled_blocks(model):
    for block in model[1:3]:
        block.compile(fullgraph=True)
    return model


def check_compiled_blocks_under_fsdp():
    model = sharded(with_compiled_blocks(language_model().tpu()))
    assert_is_fused(model, share(text_batch(0)), wrap_alone=with_compiled_blocks)


def check_compiled_blocks_under_tensor_parallelism():
    model = with_compiled_blocks(tensor_parallel(line_mesh()))
    # DTensor's backward pass fails if a compiled block gets a result that nothing has waited for.
    model[0].register_forward_hook(lambda module, inputs, output: output + 0)
    assert_is_fused(model, on_device(text_batch(0)), unmixed_optimizer, with_compiled_blocks)


def check_explain_tells_where_ranks_disagree():
    def read_on_rank_0(x):
        dist.all_reduce(x)
        if get_rank() == 0:
            x.cpu()
        dist.all_reduce(x)
        x.cpu()

    reasons, *_ = cost_of(read_on_rank_0, data(0).tpu())
    assert any("all_reduce" in reason and "rank 0" in reason for reason in reasons), reasons


def deep_model(layers):
    def make():
        blocks = (Block() for _ in range(layers))
        return nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.Linear(WIDTH, VOCAB))

    return seeded(make)


def compiled_bytes_for(layers):
    """Trains a deep model under FSDP2, and returns the size of the programs that are new."""
    model, reference = deep_model(layers).tpu(), deep_model(layers)
    for module in (*model[1:-1], model):
        fully_shard(module)
    step, reference_step = (step_of(m, new_optimizer(m)) for m in (model, reference))
    with TemporaryDirectory() as folder:
        _C.save_programs_in(folder)
        step(share(text_batch(0)))
        _C.save_programs_in(None)
        compiled = sum(path.stat().st_size for path in Path(folder).glob("*.mlir"))
    reference_step(text_batch(0))
    torch.testing.assert_close(whole(model.state_dict()), reference.state_dict())
    return compiled


def check_layers_share_their_programs():
    shallow, deep = compiled_bytes_for(16), compiled_bytes_for(40)
    assert shallow > 0 and deep < shallow / 2, (shallow, deep)


# The later lengths are new, but they lie within the bucket of the earlier ones.
EARLY_LENGTHS, LATE_LENGTHS = [18, 30, 22, 26, 18, 30], [20, 28, 24]


def assert_stops_compiling(run):
    for length in EARLY_LENGTHS:
        run(length)
    # As in `warm_cost_of`, one step may be cut in an unusual place.
    counts = []
    for length in LATE_LENGTHS:
        before = new_programs()
        run(length)
        counts.append(new_programs() - before)
    assert counts.count(0) >= len(counts) - 1, counts


def check_ragged_collectives():
    rank, size, group = get_rank(), get_world_size(), dist.group.WORLD

    def run(length):
        everyone = [data(other, length * size, 3) for other in range(size)]
        x = everyone[rank].tpu() + 1
        parts = torch.stack(everyone).view(size, size, length, 3) + 1
        results = [
            functional.all_reduce(x, "sum", group) * 2,
            functional.all_gather_single(x, 0, group) * 2,
            functional.reduce_scatter_single(x, "sum", 0, group) * 2,
        ]
        expected = [parts.sum(0).view(-1, 3), parts.view(-1, 3), parts.sum(0)[rank]]
        assert_equal(results, [2 * one for one in expected])
        swapped = functional.all_to_all_single(x, None, None, group) * 2
        assert_equal(swapped, 2 * parts[:, rank].reshape(-1, 3))

    assert_stops_compiling(run)


def assert_trains_on_ragged_batches(model, own_part, run=None):
    reference = language_model()
    step = step_of(run or model, unmixed_optimizer(model))
    reference_step = step_of(reference, unmixed_optimizer(reference))

    def train_both(length):
        generator = torch.Generator().manual_seed(length)
        batch = torch.randint(VOCAB, (2, BATCH, length), generator=generator).unbind()
        step(own_part(batch))
        reference_step(batch)

    assert_stops_compiling(train_both)
    torch.testing.assert_close(whole(model.state_dict()), reference.state_dict())


def check_ragged_ddp():
    model = language_model().tpu()
    assert_trains_on_ragged_batches(model, share, DDP(model))


def check_ragged_fsdp():
    assert_trains_on_ragged_batches(sharded(language_model().tpu()), share)


def check_ragged_sequence_parallelism():
    assert_trains_on_ragged_batches(tensor_parallel(line_mesh(), by_sequence=True), on_device)
