"""Whether a library that picks a device by itself should pick "tpu"."""

import os
import warnings

import torch

import _torch_tpu_probe


def yields_to_cuda() -> bool:
    """Whether "tpu" is only the CPU plugin, which nobody has asked for, and there is a GPU."""
    if os.environ.get("TORCH_TPU_PLUGIN", "").strip() or _torch_tpu_probe.count_tpu_devices():
        return False
    # Counting comes first, because it finds a GPU without starting CUDA, which would bar a fork.
    return torch.cuda.device_count() > 0 or torch.cuda.is_available()


def trainer_yields_to_cuda() -> bool:
    """The same for a trainer. PyTorch would answer its backward pass with an internal assertion."""
    if not yields_to_cuda():
        return False
    warnings.warn(
        "torch_tpu: this trainer takes the GPU, but PyTorch cannot run a backward pass on CUDA in "
        "a process that has imported torch_tpu. To train on the GPU, leave out the import. To "
        'train on "tpu", set TORCH_TPU_PLUGIN=cpu.',
        stacklevel=1,
    )
    return True
