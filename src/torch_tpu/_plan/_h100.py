"""What XLA's CUDA plugin needs to compile for an H100, on a machine with no GPU and no driver."""

from pathlib import Path

from torch_tpu import _libraries

INSTALL = "pip install --no-deps jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm"
# An H100 SXM with 80 GB, as the text of XLA's GpuTargetConfigProto.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  dnn_version: "9.10.0"
  cub_version: "3.1.2"
}
"""


def topology_options(topology: str) -> dict[str, str]:
    # Plain "h100" is a host with four devices, so that collectives compile too.
    return {"target_config": TARGET, "topology": topology.partition(":")[2] or "1x1x4"}


def plugin() -> str:
    if library := _libraries._find("jax_plugins", "xla_cuda13/xla_cuda_plugin.so"):
        return library
    raise ImportError(f"planning for an H100 needs XLA's CUDA plugin: {INSTALL}")


def variables(library: str, dump_folder: str) -> dict[str, str]:
    """Points the plugin at the parts of CUDA that pip has installed beside it.

    If `dump_folder` is not empty, the plugin writes each optimized program there.
    """
    cuda = Path(library).parents[2] / "nvidia" / "cu13"
    if not all((cuda / part).exists() for part in ("bin/ptxas", "nvvm/libdevice")):
        raise ImportError(f"planning for an H100 needs CUDA's compiler in {cuda}: {INSTALL}")
    dump = f" --xla_dump_to={dump_folder} --xla_dump_hlo_as_text" if dump_folder else ""
    return {"XLA_FLAGS": f'--xla_gpu_cuda_data_dir="{cuda}"{dump}'}
