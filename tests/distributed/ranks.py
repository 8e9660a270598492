"""Runs functions of this folder on several ranks: as processes under torchrun, or as threads.

As a script it is what each process runs: ranks.py MODULE:PATTERN...
"""

import importlib
import os
import sys
import threading
import traceback
from datetime import timedelta
from fnmatch import fnmatch
from pathlib import Path

import torch
import torch.distributed as dist

from support import QUICK_COMPILES, run_command, run_ranks

TIMEOUT = timedelta(minutes=3)
VARIABLES = {
    "OMP_NUM_THREADS": 1,
    "PYTHONPATH": Path(__file__).parents[1],
    "TORCH_TPU_CACHE_DIR": os.environ["TORCH_TPU_CACHE_DIR"],
    "TORCH_TPU_FALLBACK": "error",
    "XLA_FLAGS": QUICK_COMPILES,
}


def on_processes(count, *checks, options=(), **variables):
    """Ranks in processes of their own exchange through Gloo."""
    return run_ranks(count, *options, __file__, *checks, **VARIABLES | variables)


def on_threads(count, *checks, **variables):
    """Ranks in one process exchange through XLA's collectives."""
    devices = {"TORCH_TPU_CPU_DEVICES": count, "TORCH_TPU_TRANSPORT": "xla"}
    return run_command([sys.executable, __file__, *checks], **VARIABLES | devices | variables)


def find(checks):
    for check in checks:
        name, _, pattern = check.partition(":")
        members = vars(importlib.import_module(name))
        found = [f for name, f in members.items() if fnmatch(name, f"check_{pattern or '*'}")]
        assert found, f"{check} matches nothing"
        yield from found


def run_as_process(functions):
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(timeout=TIMEOUT)
    for function in functions:
        function()
    dist.destroy_process_group()


def run_as_threads(functions):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    # PyTorch's own way to give each thread its own process groups.
    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, size = dist.HashStore(), torch.tpu.device_count()

    def run(rank):
        try:
            torch.tpu.set_device(rank)
            # What DTensor learns about an op on one device, it would take for true on the others.
            torch._dynamo.config.fake_tensor_cache_enabled = False
            torch.autograd.set_multithreading_enabled(False)
            dist.init_process_group(store=store, rank=rank, world_size=size, timeout=TIMEOUT)
            for function in functions:
                function()
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    if folder := os.environ.get("SAVE_PROGRAMS_IN"):
        importlib.import_module("torch_tpu._C").save_programs_in(folder)
    (run_as_process if "RANK" in os.environ else run_as_threads)(list(find(sys.argv[1:])))
