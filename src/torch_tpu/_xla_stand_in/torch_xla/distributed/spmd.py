"""The substitute for the module that PyTorch/XLA scripts import as `xs`.

A script makes its meshes after the device has started, and in any shape. So each of their axes
stands for some prime factors of the device's own mesh.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_tpu import _C

from .. import _missing, runtime

__getattr__ = _missing.attributes_of(__name__)

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]
NO_DIM = -1


class Mesh:
    """The order of `device_ids` is ignored, since it changes no value."""

    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        chips = runtime.global_runtime_device_count()
        if not math.prod(mesh_shape) == len(device_ids) == chips:
            raise ValueError(
                f"a mesh must have all {chips} chips, but has the shape {tuple(mesh_shape)} and "
                f"{len(device_ids)} ids. Without a TPU, TORCH_TPU_CPU_DEVICES sets their number"
            )
        if axis_names is not None and len(set(axis_names)) != len(mesh_shape):
            raise ValueError(f"each axis needs a name of its own, but the names are {axis_names}")
        self.device_ids, self.mesh_shape, self.axis_names = device_ids, mesh_shape, axis_names

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[Axis, int]:
        names: Sequence[Axis] = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def _index_of(self, axis: Axis) -> int:
        if axis in range(len(self.mesh_shape)):
            return int(axis)
        if axis in (names := list(self.shape())):
            return names.index(axis)
        raise ValueError(f"the mesh has no axis {axis!r}. Its axes are {dict(self.shape())}")

    def _split_dims(self, spec: PartitionSpec) -> list[int]:
        """Returns the dimension that each prime factor of the device's mesh splits."""
        dims: dict[int, int] = {}
        for dim, entry in enumerate(spec):
            for axis in [entry] if isinstance(entry, int | str) else entry or ():
                if self._index_of(axis) in dims:
                    raise ValueError(f"the mesh axis {axis!r} can split only one dimension")
                dims[self._index_of(axis)] = dim
        unmatched, split = list(self.mesh_shape), []
        for _, prime in _C.mesh_sub_axes():
            owner = next(i for i, size in enumerate(unmatched) if size % prime == 0)
            unmatched[owner] //= prime
            split.append(dims.get(owner, NO_DIM))
        return split


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    chips = runtime.global_runtime_device_count()
    return Mesh(range(chips), (chips,), None if axis_name is None else (axis_name,))


def require_spmd() -> None:
    if not runtime.is_spmd():
        raise RuntimeError("call torch_xla.runtime.use_spmd() before the device is first used")


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Splits the tensor in place, and returns it."""
    require_spmd()
    if t.device.type != "tpu":
        raise ValueError(f"expected a tensor on the device, but it is on {t.device}. Move it first")
    if len(partition_spec) != t.dim():
        raise ValueError(
            f"a spec needs one entry for each of {t.dim()} dimensions, but is {partition_spec!r}"
        )
    # The tensor keeps its strides, from which autograd derives the gradient of a view.
    strides = t.stride()
    order = sorted(range(t.dim()), key=lambda dim: -strides[dim])
    dims = mesh._split_dims([partition_spec[dim] for dim in order])
    stored = t.detach().permute(order)
    # A part of another tensor must go on sharing that tensor's memory.
    if t._base is None or (stored.is_contiguous() and t.numel() == t._base.numel()):
        t.data = _C.shard(stored, dims).permute([order.index(dim) for dim in range(t.dim())])
    return t


def clear_sharding(t: Tensor) -> Tensor:
    """Gives every chip the whole tensor, and returns it."""
    return mark_sharding(t, get_1d_mesh(), [None] * t.dim())


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: PartitionSpec
    # This says that each host loads its own part of a batch, and a mesh has just one host.
    minibatch: bool = False

    def can_apply(self, t: Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)
