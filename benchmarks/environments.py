"""Installs each peer (TorchTPU, PyTorch/XLA) in its own environment, and sets up its process."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from xla_plugins import xla_cpu_pjrt

from _torch_tpu_probe import count_tpu_devices

HERE = Path(__file__).parent
PEERS = HERE.parent / "build" / "peers"
PLUGIN = Path(xla_cpu_pjrt.__file__).with_name("xla_cpu_pjrt.so")
ON_TPU = count_tpu_devices() > 0
TRANSFORMERS = "transformers==5.27.1"
# TorchTPU's own requirements, except libtpu.
TORCHTPU_NEEDS = ["numpy", "absl-py", "portpicker", "tensorboard", "frozendict", "immutabledict"]


def pip(python: Path, *arguments: str, check: bool = True) -> None:
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*command, *arguments], check=check, capture_output=not check)


def install_torch(python: Path, version: str) -> None:
    """Installs the small CPU build from PyTorch's index, or the default build if that fails."""
    quickly = ["--no-deps", "--retries", "0", "--timeout", "10"]
    index = ["--index-url", "https://download.pytorch.org/whl/cpu"]
    pip(python, *quickly, *index, f"torch=={version}", check=False)
    pip(python, f"torch=={version}", TRANSFORMERS)


def install_torchtpu(python: Path) -> None:
    install_torch(python, "2.13.0")
    pip(python, *TORCHTPU_NEEDS, "pyzmq")
    pip(python, "torch-tpu==0.2.0", *([] if ON_TPU else ["--no-deps"]))
    compiler = ["c++", "-std=c++20", "-O2", "-shared", "-fPIC", "-I", PLUGIN.with_name("include")]
    subprocess.run([*compiler, HERE / "memory_kinds.cc", "-o", PEERS / "plugin.so"], check=True)


def install_torchxla(python: Path) -> None:
    install_torch(python, "2.9.0")
    pip(python, "torch-xla[tpu]==2.9.0" if ON_TPU else "torch-xla==2.9.0")


INSTALLERS = {"torchtpu": install_torchtpu, "torchxla": install_torchxla}


@cache
def python_for(family: str) -> Path:
    if family not in INSTALLERS:
        return Path(sys.executable)
    folder = PEERS / family
    if not (folder / "ready").exists():
        print(f"Installing {family} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        INSTALLERS[family](folder / "bin" / "python")
        (folder / "ready").touch()
    return folder / "bin" / "python"


def command_for(backend: str) -> list[str | Path]:
    family = backend.partition("-")[0]
    # A peer can load libtpu, which on a machine without chips calls a cloud metadata server.
    isolation = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
    is_isolated = family in INSTALLERS and not ON_TPU
    return [*isolation * is_isolated, python_for(family), HERE / "worker.py", backend]


def variables_for(backend: str, cache_folder: Path) -> dict[str, str]:
    """Returns a worker's environment. Backends that cache programs on disk use `cache_folder`."""
    variables = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PJRT_DEVICE": "TPU" if ON_TPU else "CPU",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1" if backend.startswith("torch") else "0",
        "TORCH_TPU_CACHE_DIR": str(cache_folder),
        "TORCH_TPU_FALLBACK": "error",
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder),
    }
    if ON_TPU:
        return variables
    cpu_plugin = {"TPU_LIBRARY_PATH": str(PEERS / "plugin.so"), "WRAPPED_PLUGIN": str(PLUGIN)}
    offline = {"TPU_SKIP_MDS_QUERY": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
    return variables | offline | (cpu_plugin if backend.startswith("torchtpu") else {})
