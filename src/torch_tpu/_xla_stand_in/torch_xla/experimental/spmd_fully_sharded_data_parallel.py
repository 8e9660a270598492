"""The substitute for PyTorch/XLA's FSDP on a mesh."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _missing
from ..distributed import spmd

__getattr__ = _missing.attributes_of(__name__)


class SpmdFullyShardedDataParallel(nn.Module):
    """Only moves the module, since a mesh splits weights and batches as FSDP would by default."""

    def __init__(
        self,
        module: nn.Module,
        mesh: spmd.Mesh | None = None,
        shard_output: Callable[[Any, Any], object] | None = None,
        **wrapping_options: Any,
    ) -> None:
        super().__init__()
        spmd.require_spmd()
        # The keys of existing checkpoints begin with this name.
        self._orig_module = module.to("tpu")
        self._mesh, self._shard_output = mesh or spmd.get_global_mesh(), shard_output

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._shard_output:
            self._shard_output(output, self._mesh)
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)
