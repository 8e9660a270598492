"""A training step of transformers' Llama under each of PyTorch's kinds of parallelism."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from deep_sizes import Size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

RATE = 1e-3
BY_COLUMN = "self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"
BY_ROW = "self_attn.o_proj", "mlp.down_proj"


def new_llama(layers: int, size: Size) -> Any:
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.inner,
        num_hidden_layers=layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def batch_for(strategy: str, size: Size) -> torch.Tensor:
    """Returns this rank's tokens. Under tensor parallelism, all ranks have the same ones."""
    generator = torch.Generator().manual_seed(0 if strategy == "tp" else dist.get_rank())
    return torch.randint(size.vocabulary, (size.batch, size.tokens), generator=generator)


def parallelize(model: Any, strategy: str) -> Any:
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    if strategy == "ddp":
        return DistributedDataParallel(model)
    if strategy == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    if strategy == "tp":
        styles = {name: ColwiseParallel() for name in BY_COLUMN}
        styles |= {name: RowwiseParallel() for name in BY_ROW}
        for layer in model.model.layers:
            parallelize_module(layer, mesh, styles, src_data_rank=None)
    return model


def training(model: Any, strategy: str, ids: torch.Tensor) -> Callable[[], float]:
    """Returns a step, which returns this rank's loss. The strategy "alone" is one device."""
    model = parallelize(model.to("tpu"), strategy)
    # One foreach op cannot take both DTensors and plain tensors.
    foreach = False if strategy == "tp" else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE, foreach=foreach)

    def step() -> float:
        batch = ids.to("tpu")
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
