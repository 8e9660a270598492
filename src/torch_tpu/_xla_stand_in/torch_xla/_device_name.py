"""Makes the name "xla" mean the tpu device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _renamed(value: Any) -> Any:
    if isinstance(value, str) and value.partition(":")[0] == "xla":
        return "tpu" + value.removeprefix("xla")
    if isinstance(value, torch.device) and value.type == "xla":
        return _renamed(str(value))
    return value


class _Renamer(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _renamed(kwargs["device"])}
        if function in (torch.Tensor.to, torch.device, torch._C._nn._parse_to):
            args = [*map(_renamed, args)]
        return function(*args, **kwargs or {})


def translate() -> None:
    _Renamer().__enter__()  # type: ignore[no-untyped-call]
    start_autocast = torch.autocast.__init__

    @functools.wraps(start_autocast)
    def init(self: Any, device_type: str, *arguments: Any, **options: Any) -> None:
        start_autocast(self, _renamed(device_type), *arguments, **options)

    torch.autocast.__init__ = init  # type: ignore[method-assign]
