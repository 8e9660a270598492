"""The slow imports that the server of `forking.py` makes once, for all of its children."""

import gc
import importlib

import torch

# The libraries look for an accelerator while they are imported, so the backend comes first.
MODULES = [
    "torch_tpu",
    "torch_tpu._compile",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "torch.testing._internal.distributed.multi_threaded_pg",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "lightning",
    "pytest",
]

gc.disable()
for name in MODULES:
    importlib.import_module(name)
# Frozen objects are not scanned by the children's collections, which would copy their pages.
gc.freeze()
gc.enable()
assert not torch.tpu.is_initialized(), "a forked child cannot use its parent's device"
