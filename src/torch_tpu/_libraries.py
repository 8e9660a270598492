"""Finding the plugins that are installed."""

import importlib.util
from pathlib import Path


def _find(package: str, file_name: str) -> str:
    """Returns "" if the package is missing. It is not imported: that could start it."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return ""
    folders = (spec.submodule_search_locations or []) if spec else []
    paths = (Path(folder, file_name).absolute() for folder in folders)
    return next((str(path) for path in paths if path.is_file()), "")


def cpu_plugin() -> str:
    return _find("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so")


def libtpu() -> str:
    return _find("libtpu", "libtpu.so")
