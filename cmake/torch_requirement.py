"""Tells the build which torch to compile against, and pins the wheel to that same one.

PyTorch's C++ interface changes with every release.
"""

import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

USUAL = "2.13.0"


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [f"torch=={os.environ.get('TORCH_TPU_BUILD_FOR', '').strip() or USUAL}"]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    installed = metadata.version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={installed}", *settings["others"]]}
