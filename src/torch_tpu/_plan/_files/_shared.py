"""The paths that a plan may really write to, since no script saves its results there."""

import os
from pathlib import Path

# The names of cache folders that can be anywhere: Python's, Inductor's, and Hugging Face's.
CACHE_PREFIXES = ("__pycache__", "torchinductor_", "models--", "datasets--", ".locks")


def shared_folders() -> set[Path]:
    """Returns the kernel's virtual folders, and the caches that other programs share."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    folders: list[str | Path | None] = [
        "/proc",
        "/sys",
        hugging_face / "hub",
        hugging_face / "xet",
        hugging_face / "modules",
        Path(os.environ.get("TORCH_HOME") or caches / "torch", "hub"),
        os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions",
        os.environ.get("TORCHINDUCTOR_CACHE_DIR"),
    ]
    return {Path(folder).expanduser().resolve() for folder in folders if folder}


def is_shared(path: Path) -> bool:
    """Returns whether a path is within a cache, or is a device, a pipe or a socket."""
    if any(part.startswith(CACHE_PREFIXES) for part in path.parts):
        return True
    return path.exists() and not (path.is_file() or path.is_dir() or path.is_symlink())
