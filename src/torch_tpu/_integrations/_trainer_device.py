"""Trainer looks for "tpu" before CUDA, so it would prefer the CPU plugin to a real GPU."""

from typing import Any

from torch_tpu._integrations._default_device import trainer_yields_to_cuda


def adapt(training_args: Any) -> None:
    # Releases of transformers without this function never pick "tpu".
    if not hasattr(training_args, "is_torch_tpu_available"):
        return
    is_available = training_args.is_torch_tpu_available

    def is_the_default(*arguments: Any, **options: Any) -> bool:
        return not trainer_yields_to_cuda() and is_available(*arguments, **options)

    training_args.is_torch_tpu_available = is_the_default
