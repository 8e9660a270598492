"""Runs the `check_*` functions of this folder on several ranks: as processes, or as threads.

As a script, this file is what each process under torchrun runs: ranks.py MODULE:FUNCTION
"""

import os
import pkgutil
import sys
import threading
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from forking import fork, fork_ranks
from support import suite_variables
from torch_tpu import _C

TIMEOUT = timedelta(minutes=3)


def checks_in(module):
    return [value for name, value in vars(module).items() if name.startswith("check_")]


def for_each(*checks):
    """Makes a test of each check, which the test gets as its parameter `check`."""
    names = [check.__name__.removeprefix("check_") for check in checks]
    return pytest.mark.parametrize("check", checks, ids=names)


def tell(news):
    """Tells the other ranks something through the store, of which the device knows nothing."""
    dist.distributed_c10d._get_default_store().set(news, "")


def wait_to_hear(news):
    dist.distributed_c10d._get_default_store().wait([news], TIMEOUT)


def on_processes(count, *checks, **variables):
    """Ranks in processes of their own exchange through Gloo."""
    fork_ranks(count, run_as_process, checks, **variables)


def on_threads(count, *checks, save_programs_in=None, **variables):
    """Ranks in one process exchange through XLA's collectives."""
    devices = {"TORCH_TPU_CPU_DEVICES": count, "TORCH_TPU_TRANSPORT": "xla"}
    fork(run_as_threads, checks, save_programs_in, **suite_variables() | devices | variables)


def join_as_process():
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(timeout=TIMEOUT)


def run_as_process(functions):
    join_as_process()
    for function in functions:
        function()
    dist.destroy_process_group()


def run_as_threads(functions, save_programs_in):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    if save_programs_in:
        _C.save_programs_in(str(save_programs_in))
    # PyTorch's own tests give each thread its own process groups in this way.
    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, size = dist.HashStore(), torch.tpu.device_count()

    def run(rank):
        try:
            torch.tpu.set_device(rank)
            # With this cache, DTensor would reuse one device's fake results on the other devices.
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
    run_as_process([pkgutil.resolve_name(sys.argv[1])])
