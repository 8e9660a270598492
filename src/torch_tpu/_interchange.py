"""Lets tensors leave through multiprocessing and DLPack, which know only PyTorch's own devices."""

import pickle
import warnings
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.dlpack import DLDeviceType


def _upload(storage: torch.UntypedStorage, device: torch.device) -> Any:
    return storage.to(device=device)


def _upload_pickled(pickled: bytes, device: torch.device) -> Any:
    return _upload(pickle.loads(pickled).untyped_storage(), device)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """Only one process can hold a chip, so another process gets a copy."""
    if storage.device.type != "tpu":
        return reduce_storage(storage)
    if get_spawning_popen() is None:
        return _upload, (storage.cpu(), storage.device)
    # A new process inherits shared memory only when it starts, and by then our copy would be gone.
    host_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu())
    return _upload_pickled, (pickle.dumps(host_bytes), storage.device)


def _register_multiprocessing() -> None:
    share_memory: Any = torch.Tensor.share_memory_
    is_shared: Any = torch.Tensor.is_shared

    def share_unless_on_device(self: torch.Tensor) -> Any:
        if self.device.type != "tpu":
            return share_memory(self)
        message = "another process gets a copy of a tpu tensor, and does not see later updates"
        warnings.warn(f"torch_tpu: {message}", stacklevel=2)
        return self

    def is_ready_to_send(self: torch.Tensor) -> Any:
        return self.device.type == "tpu" or is_shared(self)

    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    torch.Tensor.share_memory_ = share_unless_on_device  # type: ignore[method-assign]
    torch.Tensor.is_shared = is_ready_to_send  # type: ignore[method-assign]


def _register_dlpack() -> None:
    dlpack_device, from_dlpack = torch.Tensor.__dlpack_device__, torch._C._from_dlpack

    def device_of(self: torch.Tensor) -> Any:
        if self.device.type != "tpu":
            return dlpack_device(self)
        return DLDeviceType.kDLExtDev, self.device.index

    def from_capsule(data: Any) -> torch.Tensor:
        tensor = from_dlpack(data)
        if tensor.device.type != "tpu":
            return tensor
        # The capsule has only an address. `set_` finds the storage that the address lies in.
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *geometry)

    torch.Tensor.__dlpack_device__ = device_of  # type: ignore[method-assign]
    torch._C._from_dlpack = from_capsule


def register() -> None:
    _register_multiprocessing()
    _register_dlpack()
