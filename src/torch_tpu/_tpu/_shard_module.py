"""`torch.tpu.shard_module`, which splits a model's parameters by their names."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from torch_tpu import _C
from torch_tpu._tpu._mesh import Spec, shard

Model = TypeVar("Model", bound=nn.Module)


def shard_module(module: Model, plan: Mapping[str, Spec | str] | None = None) -> Model:
    """Splits the parameters and buffers that the plan names, in place, and returns the module.

    A key is a pattern such as ``"layers.*.q_proj.weight"``, which has to match the end of the name
    of a tensor or of its module. The first key that matches counts. A value is a spec for
    ``shard()``, or a style from a ``tp_plan`` of transformers, such as ``"colwise"``. Styles use
    the mesh axis "model", or else the last one. With no plan, the module's own ``tp_plan`` is used.

    Gradients, and optimizer state that is made afterwards, are split as their parameters are.

    Example::

        torch.tpu.shard_module(model, {"up.weight": ("model", None), "down": "rowwise"})
    """
    if plan is None:
        plan = getattr(module, "tp_plan", None)
    if not plan:
        raise ValueError(f"the plan is empty, and {type(module).__name__} has no `tp_plan` for it")
    tensors = {
        **dict(module.named_buffers(remove_duplicate=False)),
        **dict(module.named_parameters(remove_duplicate=False)),
    }
    _require_matches(plan, list(tensors))

    specs: dict[Tensor, Spec] = {}
    for name, tensor in tensors.items():
        choice = next((plan[key] for key in plan if _matches(name, key)), None)
        if isinstance(choice, str):
            choice = _spec_of_style(choice, tensor, module.get_submodule(name.rpartition(".")[0]))
        if choice is not None:
            _require_valid(name, tensor, choice)
            specs.setdefault(tensor, choice)
    # Replacing the data keeps the parameter, and with it tied weights and an optimizer's lists.
    for tensor, spec in specs.items():
        tensor.data = shard(tensor.data, spec)
    return module


def _matches(name: str, pattern: str) -> bool:
    owner = name.rpartition(".")[0]
    return any(fnmatchcase(f".{path}", f"*.{pattern}") for path in (name, owner))


def _require_matches(plan: Mapping[str, Spec | str], names: list[str]) -> None:
    """A library's plan also names layers that a model may lack, so styles need only one match."""
    unused = [key for key in plan if not any(_matches(name, key) for name in names)]
    mistaken = [key for key in unused if len(unused) == len(plan) or not isinstance(plan[key], str)]
    if mistaken:
        raise ValueError(f"no parameter matches {mistaken}. Their names begin with {names[:3]}")


def _require_valid(name: str, tensor: Tensor, spec: Spec) -> None:
    """Tries the spec on an empty tensor, so that a bad plan changes nothing."""
    try:
        shard(tensor.new_empty([0] * tensor.dim()), spec)
    except ValueError as error:
        raise ValueError(f"cannot shard {name}: {error}") from None


def _spec_of_style(style: str, tensor: Tensor, owner: nn.Module) -> Spec | None:
    """Returns None for a style that says nothing of how the tensor is stored."""
    # A linear layer's weight has its output features first, and an embedding has them last.
    outputs, inputs = (-1, -2) if isinstance(owner, nn.Embedding) else (-2, -1)
    dim: int | None
    if "colwise" in style:
        dim = outputs if tensor.dim() > 1 else 0
    elif "rowwise" in style:
        dim = inputs if tensor.dim() > 1 else None
    elif style == "grouped_gemm":
        dim = 0
    elif style.startswith("replicate"):
        dim = None
    elif any(word in style for word in ("moe", "ep_", "sequence", "gather", "local", "mla")):
        return None
    else:
        raise ValueError(f'{style!r} is neither a spec nor a style, such as "colwise" or "rowwise"')

    axes = [name for name, _ in _C.mesh_axes()]
    spec: list[str | None] = [None] * tensor.dim()
    if dim is not None and axes and spec:
        spec[dim] = "model" if "model" in axes else axes[-1]
    return spec
