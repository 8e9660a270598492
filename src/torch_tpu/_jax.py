"""Lowers a JAX function to StableHLO, for both spellings of `jax_op`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_tpu._stablehlo import Module, Type
from torch_tpu._tpu import get_device_name

try:
    import jax
except ImportError as error:
    raise ImportError("jax_op needs JAX: install torch-tpu-pjrt[pallas]") from error

from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

__all__ = ["Lowered", "Target", "jax", "lower", "types_of"]

# Only one runtime at a time can hold the chips, so JAX must stay on the CPU.
jax.config.update("jax_platforms", "cpu")

DEFAULT_DEVICE_KIND = "TPU v6 lite"
# These chips join their two cores into one device.
MEGACORE_KINDS = ("TPU v4", "TPU v5", "TPU v5p")


class Target(NamedTuple):
    """What JAX lowers for. A field that is None follows the device."""

    platform: str | None = None
    device_kind: str | None = None


class Lowered(NamedTuple):
    module: Module
    # JAX's description of the nest of tuples and lists that holds the results.
    result_tree: Any


def types_of(tensors: Iterable[Tensor]) -> tuple[Type, ...]:
    return tuple(Type(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in tensors)


def _abstract_device(target: Target) -> AbstractDevice:
    platform, kind = target
    # Asking for the name starts the device, which an export for a named chip does not need.
    if not (platform and kind):
        name = get_device_name()
        platform = platform or ("cpu" if "CPU plugin" in name else "tpu")
        kind = kind or (name if name.startswith("TPU") else DEFAULT_DEVICE_KIND)
    return AbstractDevice(kind, num_cores=2 if kind in MEGACORE_KINDS else 1, platform=platform)


def lower(
    function: Callable[..., Any],
    types: Sequence[Type],
    target: Target,
    donated: Sequence[int] = (),
    aliases: Mapping[int, int] | None = None,
) -> Lowered:
    device = _abstract_device(target)
    names = [str(dtype).removeprefix("torch.") for _, dtype in types]
    is_wide = any(name in ("int64", "uint64", "float64", "complex128") for name in names)
    # True selects Pallas's plain interpreter, which needs no callbacks into Python.
    interpret: Any = True if device.platform == "cpu" else None
    with (
        # Without x64, JAX would silently narrow 64-bit dtypes to 32 bits.
        jax.enable_x64(is_wide),
        # JAX sees only the CPU, so this is how a kernel learns about the chip.
        use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
        pltpu.force_tpu_interpret_mode(interpret),
    ):
        examples = map(jax.ShapeDtypeStruct, (shape for shape, _ in types), names)
        traced = jax.jit(function, keep_unused=True).trace(*examples)
        lowered = traced.lower(lowering_platforms=(device.platform,))
        return Lowered(Module(lowered.as_text(), donated, aliases), lowered.out_tree)
