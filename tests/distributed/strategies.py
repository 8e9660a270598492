"""PyTorch's own kinds of parallelism, each against the same training in one process on the CPU."""

import copy
import os
import threading
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed import get_rank, get_world_size, pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from support import new_programs

VOCAB, WIDTH, HEAD_WIDTH, BATCH, LENGTH = 24, 16, 4, 8, 4
STEPS, WARM_STEPS = 5, 3
# Ranks that are threads share the CPU's generator.
DRAWING = threading.Lock()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, cache=None):
        normal = self.norm(x)
        q, k, v = (
            project(normal).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        is_causal = not cache
        if cache is not None:
            cache[:] = k, v = [torch.cat(p, 2) for p in zip(cache, (k, v), strict=False)] or (k, v)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return x + self.out(attended.transpose(1, 2).flatten(2))


def seeded(make):
    with DRAWING:
        torch.default_generator.manual_seed(0)
        return make()


def language_model():
    return seeded(
        lambda: nn.Sequential(nn.Embedding(VOCAB, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCAB))
    )


def text_batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCAB, (2, BATCH, LENGTH), generator=generator).unbind()


def share(tensors, mesh=None):
    rank, size = (mesh.get_local_rank(), mesh.size()) if mesh else (get_rank(), get_world_size())
    return [tensor.chunk(size)[rank].tpu() for tensor in tensors]


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def backward(model, inputs, targets):
    loss = loss_of(model(inputs), targets)
    loss.backward()
    return loss.detach()


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, gradients_at, steps=range(STEPS), optimizer=None):
    """Returns the losses. Only rank 0 reads each loss at once, as a job that logs does."""
    optimizer, losses = optimizer or new_optimizer(model), []
    is_ranked = next(model.parameters()).is_tpu
    for step in steps:
        if is_ranked and step == steps.start + WARM_STEPS:
            dist.barrier()
            warm = new_programs()
            dist.barrier()
        optimizer.zero_grad()
        loss = gradients_at(step)
        optimizer.step()
        losses.append(loss.cpu() if not is_ranked or get_rank() == 0 else loss)
    if is_ranked and len(steps) > WARM_STEPS:
        assert new_programs() == warm, "it is still compiling"
        dist.barrier()
    return torch.stack([loss.cpu() for loss in losses])


def whole(state):
    return {k: (v.full_tensor() if isinstance(v, DTensor) else v).cpu() for k, v in state.items()}


def averaged(losses):
    dist.all_reduce(losses := losses.tpu(), dist.ReduceOp.AVG)
    return losses.cpu()


def assert_as_alone(losses, model, reference, batch_at=text_batch, tolerance=1e-5):
    expected = train(reference, lambda step: backward(reference, *batch_at(step)))
    state = whole(model.state_dict())
    wanted = {name: reference.state_dict()[name] for name in state}
    torch.testing.assert_close((losses, state), (expected, wanted), rtol=tolerance, atol=tolerance)


def assert_trains(model, run=None, data_mesh=None, **options):
    run = model if run is None else run
    losses = train(model, lambda step: backward(run, *share(text_batch(step), data_mesh)))
    assert_as_alone(averaged(losses), model, language_model(), **options)


def check_ddp():
    model = language_model().tpu()
    # DDP starts every rank from the weights of rank 0.
    model[0].weight.data += get_rank()
    assert_trains(model, DistributedDataParallel(model, bucket_cap_mb=0.002))


def check_ddp_that_accumulates_in_bucket_views_and_has_unused_weights():
    model, reference = language_model().tpu(), language_model()
    for module, device in ((model, "tpu"), (reference, "cpu")):
        module[1].unused = nn.Parameter(torch.ones(3, device=device))
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=True)

    def accumulate(step):
        total = 0
        halves = zip(*(tensor.chunk(2) for tensor in share(text_batch(step))), strict=True)
        for context, (inputs, targets) in zip((ddp.no_sync, nullcontext), halves, strict=True):
            with context():
                loss = loss_of(ddp(inputs), targets) / 2
                loss.backward()
            total += loss.detach()
        return total

    assert_as_alone(averaged(train(model, accumulate)), model, reference)


def check_ddp_with_sparse_gradients():
    model, reference = language_model().tpu(), language_model()
    model[0].sparse = True
    ddp = DistributedDataParallel(model)
    optimizers = [torch.optim.Adagrad(one.parameters(), eps=0.1) for one in (model, reference)]
    for step in range(3):
        backward(ddp, *share(text_batch(step)))
        backward(reference, *text_batch(step))
        assert model[0].weight.grad.is_sparse
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(whole(model.state_dict()), reference.state_dict())


def check_ddp_with_sync_batch_norm():
    def image_batch(step):
        images = torch.randn(BATCH, 2, 3, 3, generator=torch.Generator().manual_seed(step))
        return images, text_batch(step)[1][:, 0]

    layers = [nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    reference = seeded(lambda: nn.Sequential(nn.Conv2d(2, 4, 2), *layers, nn.Linear(16, VOCAB)))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).tpu()
    ddp = DistributedDataParallel(model)
    losses = train(model, lambda step: backward(ddp, *share(image_batch(step))))
    assert_as_alone(averaged(losses), model, reference, image_batch)


def tensor_parallel(mesh, by_sequence=False):
    model = language_model().tpu()
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "*.[qkv]": parallel.ColwiseParallel(input_layouts=between),
        "*.out": parallel.RowwiseParallel(output_layouts=between),
        "3": parallel.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if by_sequence:
        plan["*.norm"] = parallel.SequenceParallel(use_local_output=True)
    with DRAWING:
        return parallel.parallelize_module(model, mesh, plan, src_data_rank=None)


def unmixed_optimizer(model):
    """PyTorch's foreach ops refuse a list that mixes DTensors and plain tensors."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def assert_trains_on_whole_batches(model, run):
    def gradients_at(step):
        return backward(run, *(tensor.tpu() for tensor in text_batch(step)))

    losses = train(model, gradients_at, optimizer=unmixed_optimizer(model))
    assert_as_alone(losses, model, language_model())


def line_mesh():
    return init_device_mesh("tpu", (get_world_size(),))


def check_tensor_parallel_training():
    for by_sequence in (False, True):
        model = tensor_parallel(line_mesh(), by_sequence)
        assert_trains_on_whole_batches(model, model)


@torch.no_grad()
def generate(model, ids, count=10):
    caches, tokens = ([], []), []
    for _ in range(count):
        x = model[0](ids)
        for block, cache in zip(model[1:3], caches, strict=True):
            x = block(x, cache)
        ids = model[3](x)[:, -1:].argmax(-1)
        tokens.append(ids.tolist())
    return tokens


def check_tensor_parallel_generation():
    model, prompt = tensor_parallel(line_mesh()), text_batch(0)[0]
    expected = generate(language_model(), prompt)
    for _ in range(2):
        assert generate(model, prompt.tpu()) == expected
    dist.barrier()
    warm = new_programs()
    assert generate(model, prompt.tpu()) == expected
    assert new_programs() == warm
    dist.barrier()


def sharded(model, **options):
    for module in (model[1], model[2], model):
        fully_shard(module, **options)
    return model


def check_fsdp():
    assert_trains(sharded(language_model().tpu()))


def check_fsdp_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = sharded(language_model().tpu(), mp_policy=policy)
    # The tolerance is that of bfloat16, since the CPU's run is in float32.
    assert_trains(model, tolerance=1.6e-2)


def check_fsdp_saves_memory():
    def held_and_peak(wrap):
        torch.tpu.synchronize()
        before = torch.tpu.memory_reserved()
        model = wrap(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16))).tpu())
        optimizer = new_optimizer(model)
        for _ in range(3):
            torch.tpu.reset_peak_memory_stats()
            optimizer.zero_grad()
            model(torch.ones(2, 512, device="tpu")).sum().backward()
            optimizer.step()
        torch.tpu.synchronize()
        return torch.tpu.memory_reserved() - before, torch.tpu.max_memory_reserved() - before

    def shard_layers(model):
        for module in (*model, model):
            fully_shard(module)
        return model

    (held, peak), (held_in_shards, peak_in_shards) = map(held_and_peak, (lambda m: m, shard_layers))
    assert held_in_shards < 1.05 * held / get_world_size()
    assert peak_in_shards < 0.5 * peak


def check_fsdp_with_tensor_parallelism():
    mesh = init_device_mesh("tpu", (2, get_world_size() // 2), mesh_dim_names=("data", "model"))
    model = sharded(tensor_parallel(mesh["model"], by_sequence=True), mesh=mesh["data"])
    assert_trains(model, data_mesh=mesh["data"])


def check_pipelines():
    rank, size = get_rank(), get_world_size()
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        part = language_model()[rank * 4 // size : (rank + 1) * 4 // size].tpu()
        stage = pipelining.PipelineStage(part, rank, size, torch.device("tpu", rank))
        schedule = kind(stage, n_microbatches=4, loss_fn=loss_of)

        def gradients_at(step, schedule=schedule):
            inputs, targets = (tensor.tpu() for tensor in text_batch(step))
            losses = []
            schedule.step(*[inputs][: rank == 0], target=targets, losses=losses)
            return torch.stack(losses).detach().mean() if losses else torch.zeros(())

        losses = averaged(train(part, gradients_at)) * size
        assert_as_alone(losses, part, language_model())


class Experts(nn.Module):
    """A token's id chooses its expert. In `forward_across_ranks`, each rank has one expert."""

    def __init__(self, count):
        super().__init__()
        self.table = torch.randn(VOCAB, WIDTH)
        self.experts = nn.ModuleDict({str(i): nn.Linear(WIDTH, VOCAB) for i in range(count)})

    def forward(self, ids):
        rows = [
            self.experts[str(i % len(self.experts))](self.table[i]) for i in ids.flatten().tolist()
        ]
        return torch.stack(rows)

    def forward_across_ranks(self, ids):
        size, ids = get_world_size(), ids.flatten()
        order = (ids % size).argsort(stable=True)
        sent = (ids % size).bincount(minlength=size)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sent, received = sent.tolist(), received.tolist()
        tokens = self.table.tpu()[ids[order]]
        dist.all_to_all_single(x := tokens.new_empty(sum(received), WIDTH), tokens, received, sent)
        y = self.experts[str(get_rank())](x)
        y = differentiable.all_to_all_single(y.new_empty(len(ids), VOCAB), y, sent, received)
        return y[order.argsort()]


def check_expert_parallelism():
    model, reference = (seeded(lambda: Experts(get_world_size())) for _ in range(2))
    model.experts = nn.ModuleDict({str(get_rank()): model.experts[str(get_rank())]}).tpu()

    def gradients_at(step):
        inputs, targets = share(text_batch(step))
        loss = loss_of(model.forward_across_ranks(inputs), targets)
        (loss / get_world_size()).backward()
        return loss.detach()

    # An expert's token count changes at every step, so compiling its buckets takes more steps.
    weights = copy.deepcopy(model.state_dict())
    for _ in range(2):
        for step in range(STEPS):
            train(model, gradients_at, range(step, step + 1))
    model.load_state_dict(weights)
    assert_as_alone(averaged(train(model, gradients_at)), model, reference)


def check_compiled_ddp():
    model = language_model().tpu()
    assert_trains(model, torch.compile(DistributedDataParallel(model)))


def check_compiled_fsdp():
    model = language_model().tpu()
    for block in model[1:3]:
        block.compile(fullgraph=True)
    assert_trains(sharded(model))


def check_compiled_tensor_parallelism():
    model = tensor_parallel(line_mesh())
    assert_trains_on_whole_batches(model, torch.compile(model, fullgraph=True))


EAGER = [
    check_ddp,
    check_ddp_that_accumulates_in_bucket_views_and_has_unused_weights,
    check_ddp_with_sparse_gradients,
    check_ddp_with_sync_batch_norm,
    check_tensor_parallel_training,
    check_tensor_parallel_generation,
    check_fsdp,
    check_pipelines,
    check_expert_parallelism,
]
COMPILED = [check_compiled_ddp, check_compiled_fsdp, check_compiled_tensor_parallelism]


def train_in_shards(steps):
    """Loads the checkpoint if `steps` starts late, and saves a checkpoint if `steps` ends early."""
    model, folder = sharded(language_model().tpu()), os.environ["CHECKPOINT"]
    optimizer = new_optimizer(model)
    if steps.start > 0:
        load(model, optimizer, folder)
    train(model, lambda step: backward(model, *share(text_batch(step))), steps, optimizer)
    if steps.stop < STEPS:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=folder)
    return model


def load(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def assert_has_final_weights(model):
    reference = language_model()
    train(reference, lambda step: backward(reference, *text_batch(step)))
    torch.testing.assert_close(whole(model.state_dict()), reference.state_dict())


def check_saving_a_checkpoint():
    train_in_shards(range(2))


def check_resuming_from_a_checkpoint():
    assert_has_final_weights(train_in_shards(range(2, STEPS)))
