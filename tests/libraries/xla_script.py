"""A script as people write them for PyTorch/XLA. Usage: xla_script.py FILE launch|spawn"""

import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch.utils.data import DataLoader, DistributedSampler
from trainings import RATE, ROWS, problem


def train(index, path, has_group):
    assert index == xr.global_ordinal() and xm.xla_device() == torch_xla.device()
    if has_group:
        dist.init_process_group("xla", init_method="xla://")
    model, data = problem()
    model.to("xla")
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    sampler = DistributedSampler(data, xr.world_size(), xr.global_ordinal())
    loader = DataLoader(data, ROWS // xr.world_size(), sampler=sampler)
    for _ in range(2):
        for x, y in pl.MpDeviceLoader(loader, torch_xla.device()):
            with torch_xla.step():
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                xm.optimizer_step(optimizer)
            xm.mark_step()
    with torch.autocast("xla"):
        assert model(x).dtype == torch.bfloat16
    ranks = xm.all_reduce(xm.REDUCE_SUM, torch.ones((), device="xla"))
    torch_xla.sync(wait=True)
    xm.master_print(ranks.item(), xm.mesh_reduce("ranks", index, sum), xr.device_type())
    xm.save(model.state_dict(), path)
    xm.rendezvous("saved")


if __name__ == "__main__":
    if sys.argv[2] == "launch":
        torch_xla.launch(train, args=(sys.argv[1], True))
    else:
        xmp.spawn(train, args=(sys.argv[1], False))
