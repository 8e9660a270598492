"""Under torchrun, times all_reduce and a DDP step on "tpu" beside PyTorch's CPU with Gloo."""

import statistics
import time
from collections.abc import Callable

import report
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import BATCHES, WORKLOADS, Training

import torch_tpu  # noqa: F401

Step = Callable[[int], object]
ROUNDS, STEPS_PER_ROUND = 5, 3


def all_reduce(size: int, device: str, group: dist.ProcessGroup) -> Step:
    x = torch.zeros(size // 4).to(device)

    def step(_: int) -> float:
        dist.all_reduce(x, group=group)
        return x[0].item()

    return step


def ddp(name: str, device: str, group: dist.ProcessGroup) -> Step:
    training = WORKLOADS[name]
    assert isinstance(training, Training)
    model, batches = training.draw()
    wrapped = DistributedDataParallel(model.to(device), process_group=group)
    optimizer = training.optimizer(model.parameters())

    def step(index: int) -> float:
        batch = batches[(index + dist.get_rank()) % BATCHES]
        *inputs, targets = (tensor.to(device) for tensor in batch)
        optimizer.zero_grad()
        loss = training.loss(wrapped(*inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def compare(steps: list[Step]) -> list[float]:
    """Returns each step's median time in seconds. The steps alternate, after a warm-up round."""
    times: list[list[float]] = [[] for _ in steps]
    outputs: list[list[object]] = [[] for _ in steps]
    for _ in range(1 + ROUNDS):
        for step, own_times, own_outputs in zip(steps, times, outputs, strict=True):
            dist.barrier()
            for _ in range(STEPS_PER_ROUND):
                start = time.perf_counter()
                own_outputs.append(step(len(own_times)))
                own_times.append(time.perf_counter() - start)
    torch.testing.assert_close(*(own[:STEPS_PER_ROUND] for own in outputs), rtol=2e-3, atol=0)
    return [statistics.median(own[STEPS_PER_ROUND:]) for own in times]


def main() -> None:
    dist.init_process_group()
    groups = {"tpu": dist.group.WORLD, "cpu": dist.new_group(backend="gloo")}
    rows = []
    for size in (4 << 10, 1 << 20, 32 << 20):
        ours, theirs = compare([all_reduce(size, *pair) for pair in groups.items()])
        rates = (f"{s * 1e3:.3g} ms, {size / s / 1e6:,.0f} MB/s" for s in (ours, theirs))
        rows.append([f"all_reduce of {size >> 10:,} KiB", *rates, f"{ours / theirs:.2f}"])
    for name in ("mlp", "gpt"):
        ours, theirs = compare([ddp(name, *pair) for pair in groups.items()])
        times = (f"{seconds * 1e3:.3g} ms" for seconds in (ours, theirs))
        rows.append([f"DDP step of `{name}`", *times, f"{ours / theirs:.2f}"])
    if dist.get_rank() == 0:
        print(report.table([f"{dist.get_world_size()} ranks", "tpu", "CPU", "tpu / CPU"], rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
