"""The strict plugin catches each misuse of PJRT that it is meant to catch."""

from pathlib import Path

import strict_plugin

from support import run_command


def test_each_misuse_is_caught(tmp_path):
    here, headers = Path(__file__).parent, strict_plugin.CPU_PLUGIN.with_name("include")
    compiler = ["c++", "-std=c++20", "-isystem", headers, here / "misuse.cc", strict_plugin.PATH]
    run_command([*compiler, "-o", tmp_path / "misuse"])
    assert run_command([tmp_path / "misuse"], **strict_plugin.VARIABLES).stdout.splitlines() == [
        "before the download ends: hidden",
        "with no layout: 1 4 2 5 3 6",
        "with a late change to the host's memory: 9",
        "device pointers: none",
        "Buffer_IsDeleted has the wrong struct_size",
        "an argument has the wrong type",
        "a donated buffer is passed twice",
        "a buffer is used after it was donated",
    ]
