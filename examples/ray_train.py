"""Trains a classifier of scikit-learn's digits with DDP, through Ray Train's TorchTrainer.

Ray starts one worker for each chip of a slice. If a worker dies, Ray restarts all of them, and they
resume from the last epoch's checkpoint. Ray imports torch_tpu itself.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.nn.functional as F
from ray.train import Checkpoint, FailureConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--storage", required=True, help="an absolute path or a bucket that all hosts reach")
    add("--accelerator-type", default="TPU-V6E", help="Ray's name for the kind of chip")
    add("--topology", default="2x2", help="the shape of the slice")
    add("--workers", type=int, default=4, help="one for each chip of the slice")
    add("--epochs", type=int, default=5, help="of training, in all")
    add("--batch-size", type=int, default=64, help="images per step on each worker")
    return parser.parse_args(arguments)


def digits() -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))


def new_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def report(metrics: dict[str, Any], state: dict[str, Any]) -> None:
    """Every worker must report, but under DDP one worker's checkpoint is enough."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(state, Path(folder) / "state.pt")
            checkpoint = Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def train(config: dict[str, Any]) -> None:
    """Runs on each worker."""
    model, optimizer = new_model()
    parallel_model = prepare_model(model)
    loader = prepare_data_loader(
        DataLoader(digits(), config["batch_size"], shuffle=True, drop_last=True)
    )

    first_epoch = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder) / "state.pt", map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, config["epochs"]):
        if ray.train.get_context().get_world_size() > 1:
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = F.cross_entropy(parallel_model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        report(
            {"loss": loss.item(), "device": loss.device.type, "first_epoch": first_epoch},
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch},
        )


def fit(train_loop: Callable[[dict[str, Any]], None], options: argparse.Namespace) -> Result:
    trainer = TorchTrainer(
        train_loop,
        train_loop_config={"epochs": options.epochs, "batch_size": options.batch_size},
        scaling_config=ScalingConfig(
            use_tpu=True,
            accelerator_type=options.accelerator_type,
            topology=options.topology,
            num_workers=options.workers,
            # Ray's default is one worker for each host, but a process drives only one chip.
            resources_per_worker={"TPU": 1},
        ),
        run_config=RunConfig(
            storage_path=options.storage,
            failure_config=FailureConfig(max_failures=3),
        ),
    )
    return trainer.fit()


if __name__ == "__main__":
    print(fit(train, parse_arguments()).metrics)
