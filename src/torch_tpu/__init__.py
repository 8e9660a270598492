"""Runs PyTorch on TPUs. Importing this package adds the device "tpu" and the module `torch.tpu`."""

import torch

from torch_tpu._build import TORCH_VERSION as _BUILT_FOR

# Check before loading the extension, which under another torch would fail on an undefined symbol.
if torch.__version__.partition("+")[0] != _BUILT_FOR:
    raise ImportError(
        f"torch_tpu was built for torch {_BUILT_FOR} but torch {torch.__version__} is installed, "
        f"so run: pip install torch=={_BUILT_FOR}"
    )

from torch_tpu import _register, xla_compat

_register.register()

__all__ = ["xla_compat"]
