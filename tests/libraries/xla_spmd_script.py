"""A training script for PyTorch/XLA's SPMD mode. It saves its weights and some shardings."""

import sys

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.utils.data import DataLoader
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from trainings import RATE, ROWS, problem

assert not xr.is_spmd()
xr.use_spmd()
chips = xr.global_runtime_device_count()
xs.set_global_mesh(xs.Mesh(np.arange(chips), (chips // 2, 2), ("fsdp", "tensor")))
mesh = xs.get_global_mesh()


def shard_output(output, mesh):
    xs.mark_sharding(output, mesh, (("fsdp", "tensor"), None))


layer, data = problem()
model = SpmdFullyShardedDataParallel(layer, shard_output=shard_output)
xs.mark_sharding(model.weight, mesh, (None, 1))
optimizer = torch.optim.SGD(model.parameters(), RATE)
by_rows = xs.ShardingSpec(mesh, ("fsdp", None))
loader = pl.MpDeviceLoader(DataLoader(data, ROWS), torch_xla.device(), input_sharding=by_rows)
for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        output = model(x)
        torch.nn.functional.mse_loss(output, y).backward()
        optimizer.step()
        torch_xla.sync()

shardings = [torch.tpu.sharding(tensor) for tensor in (model.weight, x, output)]
shardings.append(torch.tpu.sharding(xs.clear_sharding(x)))
torch.save((chips, shardings, model.module.cpu().state_dict()), sys.argv[1])
