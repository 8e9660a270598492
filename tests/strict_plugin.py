"""Controls the plugin of tests/strict/plugin, which the Makefile builds."""

import ctypes
import functools
from pathlib import Path

from xla_plugins import xla_cpu_pjrt

PATH = Path(__file__).parents[1] / "build" / "strict_plugin.so"
CPU_PLUGIN = Path(xla_cpu_pjrt.__file__).with_name("xla_cpu_pjrt.so")
VARIABLES = {"TORCH_TPU_PLUGIN": str(PATH), "WRAPPED_PLUGIN": str(CPU_PLUGIN)}


class Numbers(ctypes.Structure):
    """`bytes_in_use` is the sum over all devices, and `bytes_limit` holds for each device."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "violations",
            "live_errors",
            "live_events",
            "live_buffers",
            "live_executables",
            "bytes_in_use",
            "fullest_bytes_in_use",
            "fullest_peak_bytes",
            "bytes_limit",
            "delay_microseconds",
            "compile_microseconds",
            "calls_until_fault",
        )
    )


@functools.cache
def _library():
    library = ctypes.CDLL(PATH)
    library.strict_numbers.restype = ctypes.POINTER(Numbers)
    library.strict_kinds_seen.restype = ctypes.c_char_p
    return library


def numbers():
    return _library().strict_numbers().contents


def reset_peak():
    """Starts `fullest_peak_bytes` again from what the fullest device holds now."""
    _library().strict_reset_peak()


def kinds_seen():
    """Returns what `fail` can target: the PJRT calls and the asynchronous steps seen so far."""
    return _library().strict_kinds_seen().decode().split()


def fail(kind, nth):
    _library().strict_fail(kind.encode(), ctypes.c_int64(nth))
