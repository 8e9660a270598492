"""Lightning takes "tpu" to mean PyTorch/XLA, and would put an unknown accelerator on the CPU."""

import os
from types import ModuleType
from typing import Any

import torch

from torch_tpu import _tpu
from torch_tpu._integrations._default_device import trainer_yields_to_cuda


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class _Accelerator:
    """The methods of a Lightning accelerator.

    `adapt` adds the base class, because `lightning` and `pytorch_lightning` each have their own.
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


def adapt(module: ModuleType) -> None:
    connector, ddp = module._AcceleratorConnector, module.DDPStrategy
    # Look up every attribute before replacing any, so a release that lacks one stays unpatched.
    choose_accelerator, choose_strategy, choose_precision = (
        connector._choose_auto_accelerator,
        connector._choose_strategy,
        connector._check_and_init_precision,
    )
    single, mixed, ddp_device_ids = (
        module.SingleDeviceStrategy,
        module.MixedPrecision,
        ddp.determine_ddp_device_ids,
    )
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
        is_mixed = self._precision_flag.endswith("-mixed") and not self._precision_plugin_flag
        if is_mixed and isinstance(self.accelerator, _Accelerator):
            return mixed(self._precision_flag, "tpu")
        return choose_precision(self)

    def device_ids(self: Any) -> Any:
        # Given device ids, Lightning would make a CUDA stream.
        return None if self.root_device.type == "tpu" else ddp_device_ids(self)

    module.AcceleratorRegistry.register("tpu", accelerator, override=True)
    connector._choose_auto_accelerator = staticmethod(auto_accelerator)
    connector._choose_strategy, connector._check_and_init_precision = strategy, precision
    ddp.determine_ddp_device_ids = device_ids
