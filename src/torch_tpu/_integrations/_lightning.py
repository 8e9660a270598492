"""Lightning takes "tpu" to mean PyTorch/XLA, and would put an unknown accelerator on the CPU."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_tpu import _tpu
from torch_tpu._integrations._default_device import trainer_yields_to_cuda


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class _Accelerator:
    """The methods of a Lightning accelerator.

    `adapt_connector` adds the base class, because each of Lightning's packages has its own.
    """

    def setup_device(self, device: torch.device) -> None:
        _tpu.set_device(device)

    def teardown(self) -> None:
        _tpu.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return _tpu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        if not isinstance(devices, list):
            devices = list(range(_local_ranks() if int(devices) < 0 else int(devices)))
        if len(devices) != _local_ranks():
            raise ValueError(
                f"{len(devices)} tpu devices take as many processes, but there are "
                f"{_local_ranks()}. Start them with torchrun --nproc-per-node {len(devices)}"
            )
        return devices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("tpu", index) for index in devices]

    auto_device_count = staticmethod(_local_ranks)
    is_available = staticmethod(_tpu.is_available)

    @staticmethod
    def name() -> str:
        return "tpu"


def adapt_connector(
    module: ModuleType, connector: Any, registry: Any, named_precision: Callable[[Any], str]
) -> None:
    """`named_precision` returns a connector's precision, or "" if the user has given a plugin."""
    # Look up every attribute before replacing any, so a release that lacks one stays unpatched.
    choose_accelerator, choose_strategy, choose_precision = (
        connector._choose_auto_accelerator,
        connector._choose_strategy,
        connector._check_and_init_precision,
    )
    single, mixed = module.SingleDeviceStrategy, module.MixedPrecision
    accelerator = type(
        "TPUAccelerator", (_Accelerator, module.Accelerator), {"__module__": __name__}
    )

    def auto_accelerator() -> Any:
        return choose_accelerator() if trainer_yields_to_cuda() else "tpu"

    def strategy(self: Any) -> Any:
        if not isinstance(self.accelerator, _Accelerator):
            return choose_strategy(self)
        is_alone = len(self._parallel_devices) == self._num_nodes_flag == 1
        return single(device=self._parallel_devices[0]) if is_alone else "ddp"

    def precision(self: Any) -> Any:
        name = named_precision(self)
        if name.endswith("-mixed") and isinstance(self.accelerator, _Accelerator):
            return mixed(name, "tpu")
        return choose_precision(self)

    registry.register("tpu", accelerator, override=True)
    connector._choose_auto_accelerator = staticmethod(auto_accelerator)
    connector._choose_strategy, connector._check_and_init_precision = strategy, precision


def without_device_ids(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Given device ids, Lightning's DDP would make a CUDA stream."""
    return lambda strategy: None if strategy.root_device.type == "tpu" else usual(strategy)


def adapt(module: ModuleType) -> None:
    def named_precision(connector: Any) -> str:
        return "" if connector._precision_plugin_flag else str(connector._precision_flag)

    ddp = module.DDPStrategy
    device_ids = without_device_ids(ddp.determine_ddp_device_ids)
    adapt_connector(
        module, module._AcceleratorConnector, module.AcceleratorRegistry, named_precision
    )
    ddp.determine_ddp_device_ids = device_ids
