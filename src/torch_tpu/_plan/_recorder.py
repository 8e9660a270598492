"""Collects the programs that a planned job would launch, and the arrays alive at each launch."""

import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves

from torch_tpu import _C

Type = tuple[tuple[int, ...], torch.dtype]
# How many arrays there are of each shape and dtype.
Census = Counter[Type]


@dataclass
class Launch:
    """One run of a program."""

    # All arrays that exist on the device while the program runs.
    arrays: Census
    # None during set-up (before the first forward pass), whose programs we do not compile.
    stablehlo: str | None = None
    # The arrays that the program itself reads or writes.
    own_arrays: Census = field(default_factory=Counter)
    # The FLOPs of matrix products and convolutions, counting the body of each loop once.
    product_flops: float = 0
    # The FLOPs that the later iterations of loops add to `product_flops`.
    repeated_flops: float = 0


@dataclass
class _Device:
    planner: _C.Planner
    set_up_launches: int = 0
    # For each optimizer step: how many launches came before it, and the state that it created.
    late_state: list[tuple[int, Census]] = field(default_factory=list)

    def launches(self) -> Iterator[Launch]:
        programs = self.planner.programs()
        for number, launch in enumerate(self.planner.launches()):
            program, before, arguments, added, once, repeated = launch
            arrays = Counter(before) + Counter(added)
            if number < self.set_up_launches:
                yield Launch(arrays)
                continue
            # From the second step on, optimizer state exists during every launch. So we add it to
            # the launches that came before it was created.
            for count, state in self.late_state:
                arrays.update(state if number < count else ())
            own = Counter(arguments) + Counter(added)
            yield Launch(arrays, programs[program], own, once, repeated)
        yield Launch(Counter(self.planner.census()))


def _shape_on_one_chip(tensor: torch.Tensor) -> tuple[int, ...]:
    shape, unused = list(tensor.shape), dict(_C.mesh_axes())
    for dim, names in enumerate(_C.sharding(tensor) if unused else ()):
        # An axis that does not divide a dimension leaves its other factors to later dimensions.
        for name in names:
            parts = math.gcd(shape[dim], unused[name])
            shape[dim] //= parts
            unused[name] //= parts
    return tuple(shape)


def _census_of(tensors: Iterable[Any], device: int) -> Census:
    """Counts a device's tensors, once per storage. A sharded tensor counts as its local shard."""
    types = {}
    for tensor in filter(torch.is_tensor, tensors):
        local = getattr(tensor, "_local_tensor", tensor)
        is_plain = type(local) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and local.device == torch.device("tpu", device):
            # A tensor that an earlier plan has left behind has no value, and so no sharding.
            with suppress(RuntimeError):
                kind = _shape_on_one_chip(local), local.dtype
                types[local.untyped_storage().data_ptr()] = kind
    return Counter(kind for address, kind in types.items() if address)


def _all_parameters() -> list[torch.Tensor]:
    tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    return [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]


class Recorder:
    def __init__(self, after_set_up: Callable[[], None] = lambda: None) -> None:
        self._after_set_up = after_set_up
        self.devices: list[_Device] = []
        # `weights` and `launches` are indexed by device.
        self.weights: list[Census] = []
        self.launches: list[list[Launch]] = []
        self._steps: Counter[int] = Counter()
        self._before_step: list[tuple[int, Census]] = []

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    @contextmanager
    def recording(self, chip: str, memory_bytes: int) -> Iterator[None]:
        gc.collect()  # Otherwise unreachable tensors would count towards the peak.
        self.devices = list(map(_Device, _C.begin_plan(chip, memory_bytes)))
        with ExitStack() as stack:
            stack.callback(_C.end_plan)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            self._forward_hook = register_module_forward_pre_hook(self._end_set_up)
            stack.enter_context(self._forward_hook)
            stack.enter_context(register_optimizer_step_pre_hook(self._begin_step))
            stack.enter_context(register_optimizer_step_post_hook(self._end_step))
            yield
            torch.accelerator.empty_cache()  # This cuts every device's tape.
            self._find_weights()
            self.launches = [list(device.launches()) for device in self.devices]

    def _find_weights(self) -> None:
        if not any(self.weights):
            parameters = _all_parameters()
            self.weights = [_census_of(parameters, index) for index in range(len(self.devices))]

    def _end_set_up(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._forward_hook.remove()
        _C.cut(_C.CutReason.PLAN)
        for device in self.devices:
            device.set_up_launches = device.planner.launch_count()
        self._find_weights()
        self._after_set_up()

    def _state_of(self, optimizer: Optimizer) -> list[tuple[int, Census]]:
        tensors = tree_leaves(list(optimizer.state.values()))
        return [
            (device.planner.launch_count(), _census_of(tensors, index))
            for index, device in enumerate(self.devices)
        ]

    def _begin_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._before_step = self._state_of(optimizer)

    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._steps[id(optimizer)] += 1
        states = zip(self.devices, self._before_step, self._state_of(optimizer), strict=True)
        for device, (count, before), (_count, after) in states:
            device.late_state.append((count, after - before))
        self._find_weights()
