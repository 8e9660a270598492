"""Reads the layouts of PJRT's structs from its C header, for a plugin that is written in Python."""

import ctypes
import functools
import re
from pathlib import Path

from xla_plugins import xla_cpu_pjrt

PATH = Path(xla_cpu_pjrt.__file__).with_name("include") / "pjrt_c_api.h"
HEADER = re.sub(r"//.*", "", PATH.read_text())
# The names of the API's functions, without "PJRT_", in the order of its table.
FUNCTIONS = re.findall(r"^  _PJRT_API_STRUCT_FIELD\(\s*PJRT_(\w+)\);", HEADER, re.M)
NUMBERS = {"bool": ctypes.c_bool, "size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64}


class Api(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("extension_start", ctypes.c_void_p),
        ("version_struct_size", ctypes.c_size_t),
        ("version_extension_start", ctypes.c_void_p),
        ("major_version", ctypes.c_int),
        ("minor_version", ctypes.c_int),
        *((name, ctypes.c_void_p) for name in FUNCTIONS),
    )


def new_api():
    """Returns a table of the header's version, in which every function is still missing."""
    major, minor = (
        int(re.search(rf"#define PJRT_API_{part} (\d+)", HEADER)[1]) for part in ("MAJOR", "MINOR")
    )
    return Api(
        struct_size=ctypes.sizeof(Api),
        version_struct_size=Api.minor_version.offset + 4 - Api.version_struct_size.offset,
        major_version=major,
        minor_version=minor,
    )


def _field_type(declared):
    if "*" in declared or "Callback" in declared:
        return ctypes.c_void_p
    # Any other field is an int or an enum.
    return NUMBERS.get(declared.strip(), ctypes.c_int)


@functools.cache
def struct(name):
    """Returns the ctypes form of the struct PJRT_`name`, whose fields are numbers and pointers."""
    body = re.search(rf"struct PJRT_{name} \{{(.*?)\n\}}", HEADER, re.S)[1]
    declarations = re.findall(r"([^;]+?)(\w+);", body)
    fields = [(field, _field_type(declared)) for declared, field in declarations]
    return type(name, (ctypes.Structure,), {"_fields_": fields})
