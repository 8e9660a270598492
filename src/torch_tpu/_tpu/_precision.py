"""Sets the precision of float32 matrix products for a block of code."""

import contextlib
import enum
import threading

from torch._compile import _disable_dynamo

from torch_tpu import _C


class Precision(enum.Enum):
    """How many bfloat16 passes make up a float32 matrix product or convolution."""

    #: One pass. The name is XLA's: this package's default is ``HIGHEST``.
    DEFAULT = 0
    #: Three passes.
    HIGH = 1
    #: Six passes.
    HIGHEST = 2


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.levels: list[int | None] = [None]


_open_blocks = _OpenBlocks()


def level_of_this_thread() -> Precision | None:
    """Returns the level of the innermost ``precision`` block that this thread is in."""
    level = _open_blocks.levels[-1]
    return None if level is None else Precision(level)


class precision(contextlib.ContextDecorator):
    """A context manager that sets the precision of float32 matrix products and convolutions.

    Within the block, the level overrides ``torch.set_float32_matmul_precision`` for the "tpu" ops
    of the calling thread. Inside a compiled function it causes a graph break.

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
        _open_blocks.levels.append(self.level.value)
        _C.set_thread_precision(self.level.value)

    @_disable_dynamo
    def __exit__(self, *exception: object) -> None:
        _open_blocks.levels.pop()
        _C.set_thread_precision(_open_blocks.levels[-1])
