"""Runs examples/ray_train.py on a local Ray, kills one worker, and compares with the CPU."""

import os
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import ray
import ray_train
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

WORKERS, EPOCHS, BATCH_SIZE = 2, 4, 128


def train_and_lose_a_worker(config):
    report = ray_train.report

    def report_or_die(metrics, state):
        assert torch.distributed.get_backend() == "tpu_dist"
        if metrics["first_epoch"] == 0 and state["epoch"] == 2 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        report(metrics, state)

    with mock.patch.object(ray_train, "report", report_or_die):
        ray_train.train(config)


def weights_from_one_process():
    model, optimizer = ray_train.new_model()
    digits = ray_train.digits()
    sampler = DistributedSampler(digits, num_replicas=1, rank=0)
    loader = DataLoader(digits, WORKERS * BATCH_SIZE, sampler=sampler, drop_last=True)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.state_dict()


def main(storage):
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray asks a cloud metadata address, so it must have no network"
    ray.init(
        address="local",
        num_cpus=WORKERS,
        resources={"TPU": WORKERS},
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        _node_ip_address="127.0.0.1",
    )
    # Ray knows no slice of two chips, so the workers get a slice of one chip each.
    flags = f"--topology 1x1 --workers {WORKERS} --epochs {EPOCHS} --batch-size {BATCH_SIZE}"
    options = ray_train.parse_arguments([*flags.split(), "--storage", storage])
    result = ray_train.fit(train_and_lose_a_worker, options)
    ray.shutdown()

    print(result.metrics)
    assert result.metrics["device"] == "tpu" and result.metrics["first_epoch"] > 0
    state = torch.load(Path(result.checkpoint.path) / "state.pt", map_location="cpu")
    torch.testing.assert_close(state["model"], weights_from_one_process())


if __name__ == "__main__":
    main(sys.argv[1])
