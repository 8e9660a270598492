"""Starts ranks as processes on the test plugin, whose XLA collectives go between processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "lanes")]


def run_on_ranks(count: int, plugin: type, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(plugin, *arguments)` on each rank, and returns what rank 0 has returned."""
    from jaxlib import _jax

    from forking import fork_ranks

    os.environ.setdefault("TORCH_TPU_CACHE_DIR", "off")
    os.environ.setdefault("TORCH_TPU_FALLBACK", "error")
    with tempfile.TemporaryDirectory() as folder:
        loader, address = Path(folder, "loader.so"), f"unix:{folder}/socket"
        source = TESTS / "lanes" / "loader.cc"
        subprocess.run(["c++", "-shared", "-fPIC", source, "-o", loader], check=True)
        coordinator = _jax.get_distributed_runtime_service(address, count)
        try:
            job = plugin, loader, address, function, arguments
            return fork_ranks(
                count, _be_rank, *job, JAX_PLATFORMS="cpu", TORCH_TPU_CACHE_DIR="off"
            )[0].value
        finally:
            coordinator.shutdown()


def _be_rank(
    kind: type, loader: Path, address: str, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    import torch.distributed as dist

    plugin = kind(address, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    plugin.checks_launches = False
    plugin.install(loader)
    dist.init_process_group(timeout=timedelta(minutes=4))
    value = function(plugin, *arguments)
    dist.destroy_process_group()
    plugin.store.shutdown()
    return value
