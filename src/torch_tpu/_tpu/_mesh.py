"""All the chips of a host as one device, and how tensors are split among them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C
from torch_tpu._transforms import apply_eagerly, is_transforming

# For each dimension: the mesh axis that splits it, several such axes, or None.
Spec = Sequence[str | Sequence[str] | None]


def set_mesh(shape: str | Mapping[str, int] = "", /, **sizes: int) -> None:
    """Makes "tpu" the mesh of all chips of this host, as ``TORCH_TPU_MESH`` does.

    Call it before the device is first used. With no arguments, or with ``"all"``, the mesh has one
    axis called "data". ``"off"`` asks for no mesh.

    Example::

        torch.tpu.set_mesh("all")
        torch.tpu.set_mesh(data=2, model=4)
    """
    if shape and sizes:
        raise TypeError("give the mesh as one argument or as keywords, but not as both")
    if isinstance(shape, Mapping):
        sizes, shape = dict(shape) | sizes, ""
    if not isinstance(shape, str) or not all(isinstance(size, int) for size in sizes.values()):
        given = sizes or shape
        raise TypeError(f'a mesh is "all", or sizes by name such as data=2, but got {given!r}')
    _C.set_mesh(shape or ",".join(f"{name}={size}" for name, size in sizes.items()) or "all")


def sharding(tensor: Tensor) -> tuple[str | tuple[str, ...] | None, ...]:
    """Returns, for each dimension, the name of the mesh axis that splits it, or None.

    A dimension that several axes split has a tuple of their names. Like reading a value, this runs
    the ops that compute the tensor. A tensor that has never been written is not split.
    """
    _require_on_device(tensor)
    return tuple(
        tuple(names) if len(names) > 1 else next(iter(names), None) for names in _C.sharding(tensor)
    )


def shard(tensor: Tensor, spec: Spec) -> Tensor:
    """Returns a copy of the tensor that is split as ``spec`` says. Its gradient is split alike.

    ``spec`` has the form that ``sharding()`` returns. A dimension is split only as far as the chips
    divide it. Without a mesh, any names are accepted and nothing is split.

    Example::

        hidden = torch.tpu.shard(hidden, ("data", None, "model"))
    """
    _require_on_device(tensor)
    return _shard_as(tensor, encoded(spec, tensor.dim()))  # type: ignore[no-any-return]


def encoded(spec: Spec, rank: int) -> str:
    """Returns the spec as text such as "data,,model", which an op's schema can hold."""
    if isinstance(spec, str) or not isinstance(spec, Sequence) or len(spec) != rank:
        raise ValueError(f"a spec needs one entry for each of {rank} dimensions, but is {spec!r}")
    return ",".join(["+".join(_names_in(entry)) for entry in spec])


def _names_in(entry: Any) -> Sequence[str]:
    if entry is None:
        return []
    names = entry if isinstance(entry, tuple | list) else [entry]
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise ValueError(
            f"a spec holds the name of a mesh axis, several or None, but has {entry!r}"
        )
    return names


def split_dims(text: str) -> list[int]:
    """Returns the dimension that each prime factor of the mesh splits, or -1."""
    axes = dict(_C.mesh_axes())
    dims: dict[str, int] = {}
    for dim, entry in enumerate(text.split(",")):
        for name in filter(None, entry.split("+")):
            if axes and name not in axes:
                raise ValueError(f"the mesh has no axis {name!r}. Its axes are {axes}")
            if name in dims:
                raise ValueError(f"the mesh axis {name!r} can split only one dimension")
            dims[name] = dim
    return [dims.get(name, -1) for name, _ in _C.mesh_sub_axes()]


def _require_on_device(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, but got {type(tensor).__name__}")
    if tensor.device.type != "tpu":
        raise ValueError(f'expected a "tpu" tensor, but it is on {tensor.device}. Move it first')


@torch.library.custom_op("torch_tpu::shard", mutates_args=())
def _shard(tensor: Tensor, spec: str) -> Tensor:
    return _C.shard(tensor, split_dims(spec))


def _keep_spec(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.spec = inputs[1]


_shard.register_fake(lambda tensor, spec: tensor.new_empty(tensor.shape))
_shard.register_autograd(
    lambda ctx, grad: (_shard_as(grad, ctx.spec), None), setup_context=_keep_spec
)


class _TransformableShard(torch.autograd.Function):
    setup_context = staticmethod(_keep_spec)

    @staticmethod
    def forward(tensor: Tensor, spec: str) -> Any:
        return _shard(tensor, spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _shard_as(grad, ctx.spec), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return _shard_as(tangent, ctx.spec)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int, None], tensor: Tensor, spec: str) -> Any:
        # The mapped dimension comes first, and stays whole.
        return _shard_as(tensor.movedim(in_dims[0], 0), f",{spec}"), 0


def _shard_as(tensor: Tensor, spec: str) -> Any:
    if is_transforming():
        return apply_eagerly(_TransformableShard, tensor, spec)
    return _shard(tensor, spec)
