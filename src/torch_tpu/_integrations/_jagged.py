"""Attention on jagged tensors knows only CUDA's fused kernels. Ours is that of `varlen_attn`."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend


def adapt(sdpa: Any) -> None:
    select, align = sdpa._select_sdp_backend, sdpa._pad_last_dim

    def select_ours(query: Any, key: Any, value: Any, mask: Any, dropout: float, *rest: Any) -> Any:
        if query.device.type != "tpu":
            return select(query, key, value, mask, dropout, *rest)
        if mask is not None or dropout != 0:
            # A nested tensor would swallow a NotImplementedError.
            raise ValueError("attention on jagged tpu tensors takes neither a mask nor dropout")
        return SDPBackend.FLASH_ATTENTION

    def align_for_cuda_only(tensor: Tensor, *options: Any) -> Any:
        return tensor if tensor.device.type == "tpu" else align(tensor, *options)

    sdpa._select_sdp_backend = select_ours
    sdpa._pad_last_dim = align_for_cuda_only
