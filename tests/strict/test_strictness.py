"""The strict plugin catches each misuse of PJRT that it is meant to catch."""

from pathlib import Path

import pytest
import strict_plugin

from support import run_command


def responses(program, part):
    return run_command([program, part], **strict_plugin.VARIABLES).stdout.splitlines()


@pytest.fixture(scope="module")
def misuse(tmp_path_factory):
    here, headers = Path(__file__).parent, strict_plugin.CPU_PLUGIN.with_name("include")
    compiler = ["c++", "-std=c++20", "-isystem", headers, here / "misuse.cc", strict_plugin.PATH]
    program = tmp_path_factory.mktemp("strict") / "misuse"
    run_command([*compiler, "-o", program])
    return program


def test_each_misuse_is_caught(misuse):
    assert responses(misuse, "device") == [
        "before the download ends: hidden",
        "with no layout: 1 4 2 5 3 6",
        "with a late change to the host's memory: 9",
        "device pointers: none",
        "Buffer_IsDeleted has the wrong struct_size",
        "an argument has the wrong type",
        "a donated buffer is passed twice",
        "a buffer is used after it was donated",
    ]


def test_a_mesh_is_checked_counted_and_failed_on_each_device(misuse):
    assert responses(misuse, "mesh") == [
        "an argument or a result has no sharding",
        "a sharding does not divide evenly",
        "an upload does not have one stride for each dimension",
        "bytes: 48 48 48 72, in all 216, at most 72",
        "no room for 24 bytes",
        "a partitioned program is run on one device",
        "a program is run on too few or too many devices",
        "an argument is on another device",
        "a donated buffer is passed twice",
        # Each column of the sum is constant, and a download is column-major.
        *["tile: 18 18 20 20 22 22", "tile: 24 24 26 26 28 28"] * 2,
        "a buffer is used after it was donated",
        "peak: higher, then 72",
        *["an injected failure of late_execution"] * 4,
    ]
