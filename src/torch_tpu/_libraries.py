"""Finds the shared libraries of the installed PJRT plugins."""

import importlib.util
from pathlib import Path


def _find(package: str, file_name: str) -> str:
    """Returns the path of a file in a package, or "" if either is missing.

    The package is not imported, because importing it could start its plugin.
    """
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
