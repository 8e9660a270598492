"""The substitute for the module that PyTorch/XLA scripts import as `xmp`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch._C._distributed_c10d import TCPStore
from torch.multiprocessing.spawn import start_processes

from torch_tpu import _tpu

from .. import _missing, runtime

__getattr__ = _missing.attributes_of(__name__)


def _run_rank(
    rank: int, variables: dict[str, str], fn: Callable[..., Any], args: Sequence[Any]
) -> None:
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    fn(rank, *args)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Starts a process for each device of this host, unless torchrun has done so."""
    count = nprocs or _tpu.device_count()
    if "RANK" in os.environ or count == 1:
        fn(runtime.global_ordinal(), *args)
        return
    # Like torchrun's agent, this process hosts the store for the ranks' rendezvous.
    store = TCPStore("127.0.0.1", 0, is_master=True)
    variables = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    start_processes(
        _run_rank, (variables, fn, args), count, daemon=daemon, start_method=start_method
    )
