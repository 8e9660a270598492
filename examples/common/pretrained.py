"""Loading a decoder from the hub or a folder, straight into each rank's share of the weights."""

import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoTokenizer

from common.decoder import Decoder
from common.experts import Experts


def open_model(name: str) -> tuple[Decoder, Any, Path]:
    """Returns the decoder on the meta device, its tokenizer, and the folder of its weights."""
    try:
        wanted = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]
        folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted)
        )
        config, tokenizer = (
            AutoConfig.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
        )
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {name}: {error}")
    with torch.device("meta"):
        return Decoder(config), tokenizer, folder


@torch.no_grad()
def load_weights(model: Decoder, folder: Path, device: torch.device) -> None:
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    sources = {key.removeprefix("model."): (file, key) for file in files for key in file.keys()}  # noqa: SIM118

    def read(name: str) -> Tensor:
        if name not in sources:
            sys.exit(f"the .safetensors files in {folder} lack the weight {name}")
        file, key = sources[name]
        return file.get_tensor(key)

    model.to_empty(device=device)
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if isinstance(owner := model.get_submodule(path), Experts):
            value = torch.stack([read(f"{path}.experts.{i}.{leaf}.weight") for i in owner.own])
        else:
            value = read(name)
        value = value.to(weight.dtype)
        if isinstance(weight, DTensor):
            value = distribute_tensor(
                value, weight.device_mesh, weight.placements, src_data_rank=None
            )
        weight.copy_(value)
