"""A process on a host that seems to have chips: mock_host.py KIND COUNT [MODULE:FUNCTION...].

The process saves the variables that libtpu would have started with, and then runs the checks. With
START_METHOD, it starts a rank for each chip, as PyTorch's tutorial on DDP does.
"""

import os
import pkgutil
import subprocess
import sys

import _torch_tpu_probe

kind, count, *checks = sys.argv[1:]
_torch_tpu_probe.tpu_kind = lambda: kind
_torch_tpu_probe.count_tpu_devices = lambda: int(count)

import torch  # noqa: E402


def start_and_report(rank, local_rank):
    # Both names lead to the process's one chip.
    assert torch.ones(2, device="tpu").to(f"tpu:{local_rank}").sum().item() == 2
    # os.environ does not show the variables that C++ has set, but a child inherits them.
    with open(f"{os.environ['MOCK_REPORT']}{rank}", "w") as report:  # noqa: PTH123
        subprocess.run(["env", "-0"], stdout=report, check=True)


def spawned_rank(rank, ranks):
    torch.accelerator.set_device_index(rank)
    store = f"file://{os.environ['MOCK_REPORT']}.store"
    torch.distributed.init_process_group(init_method=store, rank=rank, world_size=ranks)
    start_and_report(rank, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(rank))
    model(torch.full((1,), 2.0 * rank).to(rank)).backward()
    assert model.module.weight.grad.item() == ranks - 1
    torch.distributed.destroy_process_group()


if __name__ == "__main__" and "START_METHOD" in os.environ:
    # A notebook has to fork, because its functions cannot be imported.
    count = torch.accelerator.device_count()
    method = os.environ["START_METHOD"]
    torch.multiprocessing.start_processes(spawned_rank, [count], count, start_method=method)
elif __name__ == "__main__":
    assert torch.tpu.device_count() == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if os.environ.get("IMPORTS_JAX"):
        # These are the changes that importing JAX makes on a TPU host.
        os.environ["TPU_ML_PLATFORM"] = "JAX"
        os.environ.setdefault("LIBTPU_INIT_ARGS", " --xla_tpu_use_enhanced_launch_barrier=true")
    start_and_report(os.environ.get("RANK", 0), os.environ.get("LOCAL_RANK", 0))
    if checks:
        import ranks

        ranks.run_as_process(map(pkgutil.resolve_name, checks))
