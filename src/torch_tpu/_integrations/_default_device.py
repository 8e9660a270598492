"""Decides between "tpu" and a GPU, for the libraries that pick a device by themselves."""

import os
import warnings

import torch

import _torch_tpu_probe


def yields_to_cuda() -> bool:
    """Returns whether there is a GPU, while "tpu" is only a CPU plugin that nobody asked for."""
    if os.environ.get("TORCH_TPU_PLUGIN", "").strip() or _torch_tpu_probe.count_tpu_devices():
        return False
    # Try `device_count` first: it does not start CUDA, after which the process could not fork.
    return torch.cuda.device_count() > 0 or torch.cuda.is_available()


def trainer_yields_to_cuda() -> bool:
    """Like `yields_to_cuda`, but warns that a backward pass on the GPU is going to fail.

    PyTorch's own error would be an internal assertion that does not name the cause.
    """
    if not yields_to_cuda():
        return False
    warnings.warn(
        "torch_tpu: this trainer takes the GPU, but PyTorch cannot run a backward pass on CUDA in "
        "a process that has imported torch_tpu. To train on the GPU, leave out the import. To "
        'train on "tpu", set TORCH_TPU_PLUGIN=cpu.',
        stacklevel=1,
    )
    return True
