"""Corrects two of transformers' checks.

It avoids reading tensors while a graph is captured, but knows only CUDA's captures. And it turns
`flex_attention` off wherever the accelerator is "tpu".
"""

from typing import Any

import torch

from torch_tpu import _C


def adapt(import_utils: Any) -> None:
    import_utils.is_torch_flex_attn_available = import_utils.is_torch_available
    # Releases of transformers without this function do not look for a capture at all.
    if not hasattr(import_utils, "is_cuda_stream_capturing"):
        return
    is_cuda_capturing = import_utils.is_cuda_stream_capturing

    def is_capturing() -> bool:
        return not torch.compiler.is_compiling() and (_C.is_capturing() or is_cuda_capturing())

    import_utils.is_cuda_stream_capturing = is_capturing
