"""Adapters that make other libraries work with "tpu".

An adapter runs right after its library is imported, so we never import a library ourselves. Each
adapter's docstring says what would go wrong without it.
"""

import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import warnings
from types import ModuleType
from typing import Any

LIGHTNING = "trainer.connectors.accelerator_connector"
# Maps a library's module to our adapter. The adapter's `adapt` gets the library's module.
ADAPTERS = {
    "accelerate.state": "_accelerate",
    "accelerate.utils.imports": "_accelerate_device",
    f"lightning.pytorch.{LIGHTNING}": "_lightning",
    f"pytorch_lightning.{LIGHTNING}": "_lightning",
    "lightning.fabric.connector": "_fabric",
    "lightning_fabric.connector": "_fabric",
    "lm_eval.models.huggingface": "_lm_eval",
    "safetensors": "_safetensors",
    "torch.distributed.checkpoint.default_planner": "_checkpoint",
    "torch.distributed.fsdp._fully_shard._fsdp_collectives": "_fsdp",
    "torch.nested._internal.sdpa": "_jagged",
    "torch.nn.attention.flex_attention": "_flex_attention",
    "torchao.quantization.quant_api": "_torchao",
    "transformers.cache_utils": "_offloading",
    "transformers.generation.continuous_batching.continuous_api": "_serving",
    "transformers.modeling_utils": "_pretrained",
    "transformers.pipelines.base": "_pipeline",
    "transformers.trainer": "_trainer",
    "transformers.training_args": "_trainer_device",
    "transformers.utils.import_utils": "_transformers_checks",
    "triton.runtime.jit": "_triton",
}
SWITCH = "TORCH_TPU_ADAPTERS"
SWITCH_WORDS = {
    "on": True,
    "off": False,
    "1": True,
    "0": False,
    "true": True,
    "false": False,
    "yes": True,
    "no": False,
}


def _are_wanted() -> bool:
    word = os.environ.get(SWITCH, "").strip() or "on"
    if word.lower() not in SWITCH_WORDS:
        raise ValueError(f"{SWITCH} must be one of {', '.join(SWITCH_WORDS)}, but is {word!r}")
    return SWITCH_WORDS[word.lower()]


def _adapt(module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{ADAPTERS[module.__name__]}").adapt(module)
    except Exception as error:
        # A new release may lack what the adapter patches. Importing the library must still work.
        warnings.warn(f"torch_tpu cannot adapt {module.__name__}: {error!r}", stacklevel=1)


class _AdaptingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _adapt(module)


class _Watcher(importlib.abc.MetaPathFinder):
    """Python has no hook for after an import, so this finder wraps the module's real loader."""

    def find_spec(
        self, name: str, *where: Any, **options: Any
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(
            filter(None, (other.find_spec(name, *where, **options) for other in others)), None
        )
        if spec:
            spec.loader = _AdaptingLoader(spec.loader)
        return spec


def install() -> None:
    if not _are_wanted():
        return
    for name in ADAPTERS.keys() & sys.modules.keys():
        _adapt(sys.modules[name])
    sys.meta_path.insert(0, _Watcher())
