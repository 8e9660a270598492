"""Attention on jagged tensors knows only CUDA's fused kernels. Ours is that of `varlen_attn`."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend


def adapt(sdpa: Any) -> None:
    select, align = sdpa._select_sdp_backend, sdpa._pad_last_dim

    def select_ours(query: Tensor, *others: Any) -> Any:
        return SDPBackend.FLASH_ATTENTION if query.device.type == "tpu" else select(query, *others)

    def align_for_cuda_only(tensor: Tensor, *options: Any) -> Any:
        return tensor if tensor.device.type == "tpu" else align(tensor, *options)

    sdpa._select_sdp_backend = select_ours
    sdpa._pad_last_dim = align_for_cuda_only
