"""Sets the precision of float32 matrix products for a block of code."""

import contextlib
import enum
import threading
from typing import Any

import torch
from torch._compile import _disable_dynamo

# torch.set_float32_matmul_precision also overwrites these backends' own settings.
_BACKENDS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class Precision(enum.Enum):
    """How many bfloat16 passes make up a float32 matrix product or convolution."""

    #: One pass. The name is XLA's: this package's default is ``HIGHEST``.
    DEFAULT = "medium"
    #: Three passes.
    HIGH = "high"
    #: Six passes.
    HIGHEST = "highest"


class _Settings:
    """A snapshot of PyTorch's settings for the precision of matrix products."""

    def __init__(self) -> None:
        self.of_backends = [backend.fp32_precision for backend in _BACKENDS]
        try:
            self.level = torch.get_float32_matmul_precision()
        except RuntimeError:
            # PyTorch refuses to name one level once a backend's own setting contradicts it.
            self.level = "highest"

    def restore(self) -> None:
        torch.set_float32_matmul_precision(self.level)
        for backend, setting in zip(_BACKENDS, self.of_backends, strict=True):
            backend.fp32_precision = setting


class _OpenBlocks:
    """The newest open block sets the level, even if threads close their blocks out of order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[precision] = []

    def open(self, block: "precision") -> None:
        with self._lock:
            if not self._blocks:
                self._outside = _Settings()
            self._blocks.insert(0, block)
            torch.set_float32_matmul_precision(block.level.value)

    def close(self, block: "precision") -> None:
        with self._lock:
            self._blocks.remove(block)
            if self._blocks:
                torch.set_float32_matmul_precision(self._blocks[0].level.value)
            else:
                self._outside.restore()


_open_blocks = _OpenBlocks()


class precision(contextlib.ContextDecorator):
    """A context manager that sets the precision of float32 matrix products and convolutions.

    It calls ``torch.set_float32_matmul_precision``, so the level holds for all threads while the
    block is open. Inside a compiled function it causes a graph break.

    Example::

        with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
            y = x @ weight
    """

    def __init__(self, level: Precision) -> None:
        if not isinstance(level, Precision):
            raise TypeError(f"expected a torch.tpu.Precision, but got {level!r}")
        self.level = level

    @_disable_dynamo
    def __enter__(self) -> None:
        _open_blocks.open(self)

    @_disable_dynamo
    def __exit__(self, *exception: object) -> None:
        _open_blocks.close(self)
