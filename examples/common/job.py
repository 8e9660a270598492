"""The flags, the training loop and the checkpoints that the examples share."""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import torch_tpu  # noqa: F401

# The first steps include compilation, so they do not count towards the speed.
WARMUP_STEPS = 3
STEPS_PER_READ = 10
STEPS_PER_SAVE = 200


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def new_parser(about: str | None, steps: int, batch_size: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["tpu", "cpu", "cuda"], default="tpu", help="where to run")
    add("--compile", action="store_true", help="use torch.compile")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in")
    add("--steps", type=at_least(0), default=steps, help="of training, in all")
    add("--size", choices=["small", "real"], default="small", help="of the model")
    add("--batch-size", type=at_least(1), default=batch_size, help="of each rank")
    add("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    return parser


class Stopwatch:
    """Yields the steps of a loop, and times those after the first few."""

    def __init__(self, device: torch.device, steps: Iterable[Any]) -> None:
        self.device, self.steps, self.count, self.seconds = device, steps, 0, 0.0

    def __iter__(self) -> Any:
        start = self._now()
        for number, step in enumerate(self.steps):
            if number == WARMUP_STEPS:
                start, self.count = self._now(), 0
            yield step
            self.count += 1
        self.seconds = self._now() - start

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


class Job:
    """One process of a run. Under torchrun there is one for each device."""

    def __init__(self, parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> None:
        self.options = parser.parse_args(arguments)
        self.dtype = getattr(torch, self.options.dtype)
        self.rank, self.ranks = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
        self.device = torch.device(self.options.device)
        if self.device.type != "cpu":
            self.device = torch.device(self.device.type, int(os.getenv("LOCAL_RANK", 0)))
            torch.accelerator.set_device_index(self.device)
        if self.ranks > 1:
            dist.init_process_group(dist.get_default_backend_for_device(self.device))
        self.losses: list[float] = []
        self._speeds: dict[str, str] = {}
        torch.manual_seed(0)

    def print(self, *words: object, end: str = "\n") -> None:
        if self.rank == 0:
            print(*words, end=end, flush=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def prepare(self, model: nn.Module, replicate: bool = True, **ddp_options: Any) -> nn.Module:
        """Compiles the model if asked to. Returns the model, wrapped in DDP if it is replicated."""
        if self.options.compile:
            model.compile()
        return (
            DistributedDataParallel(model, **ddp_options) if replicate and self.ranks > 1 else model
        )

    def sample(self, count: int, same_on_all_ranks: bool = False) -> Tensor:
        """Returns the indices, below `count`, of the examples in this rank's next batch."""
        batches = torch.randint(count, (self.ranks, self.options.batch_size))
        return batches[0 if same_on_all_ranks else self.rank]

    def train(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        compute_loss: Callable[[], Tensor],
        per_step: tuple[int, str],
    ) -> None:
        """Runs the training loop. `per_step` is one step's work on all ranks, as (512, "rows")."""
        steps = range(self._resume(model, optimizer), self.options.steps)
        progress = tqdm(steps, "training", unit="step", disable=self.rank > 0 or not steps)
        watch, losses = Stopwatch(self.device, progress), []
        model.train()
        for step in watch:
            # Seeding at every step gives a resumed run the same random numbers as an unbroken one.
            # The CPU's seed is equal on all ranks, so that `sample` can divide one set of batches.
            torch.manual_seed(step * self.ranks + self.rank)
            torch.default_generator.manual_seed(step)
            with self.autocast():
                loss = compute_loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            # Read the loss rarely: after a read, the device idles until the next step is recorded.
            if step % STEPS_PER_READ == 0:
                progress.set_postfix(loss=loss.item())
            if (step + 1) % STEPS_PER_SAVE == 0 or step == steps[-1]:
                self._save(model, optimizer, step + 1)
        model.eval()
        mean = torch.tensor([loss.item() for loss in losses]).to(self.device) / self.ranks
        if self.ranks > 1:
            dist.all_reduce(mean)
        self.losses = mean.tolist()
        if losses:
            self.print(f"loss: {self.losses[0]:.4f} at first, {self.losses[-1]:.4f} at last")
        self.note_speed("training", watch, per_step)

    def note_speed(self, work: str, watch: Stopwatch, per_step: tuple[int, str]) -> None:
        if watch.count:
            latency, (amount, unit) = watch.seconds / watch.count, per_step
            self._speeds[work] = f"{amount / latency:,.1f} {unit}/s, {latency * 1e3:,.1f} ms a step"

    def finish(self) -> None:
        if self.device.type == "cpu":
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        else:
            peak = torch.accelerator.max_memory_reserved()
        figures = self._speeds | {f"peak memory on {self.device}": f"{peak / 2**20:,.0f} MiB"}
        self.print("; ".join(f"{name}: {figure}" for name, figure in figures.items()))
        if self.ranks > 1:
            dist.barrier()
            dist.destroy_process_group()

    def _save(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
        if not self.options.checkpoint:
            return
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        weights = {name: value for name, value in model.state_dict().items() if name not in frozen}
        self.options.checkpoint.mkdir(parents=True, exist_ok=True)
        # Write a draft and rename it, so that a job killed while saving keeps its last checkpoint.
        draft = self._path().with_suffix(".draft")
        torch.save({"step": step, "model": weights, "optimizer": optimizer.state_dict()}, draft)
        if self.ranks > 1:
            dist.barrier()
        draft.replace(self._path())

    def _resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Loads the checkpoint if there is one, and returns the number of steps already done."""
        if not self.options.checkpoint or not any(self.options.checkpoint.glob("rank*.pt")):
            return 0
        if not self._path().exists():
            sys.exit(f"{self._path()} is missing. Was the run saved by another number of ranks?")
        saved = torch.load(self._path(), map_location=self.device)
        try:
            model.load_state_dict(model.state_dict() | saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        except (RuntimeError, ValueError) as error:
            sys.exit(f"{self._path()} is from another model: {error}")
        steps = [saved["step"]] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(steps, saved["step"])
        if len(set(steps)) > 1:
            sys.exit(f"the ranks' files in {self.options.checkpoint} are from the steps {steps}")
        self.print(f"resuming after step {steps[0]}")
        return steps[0]

    def _path(self) -> Path:
        return self.options.checkpoint / f"rank{self.rank}-of-{self.ranks}.pt"
