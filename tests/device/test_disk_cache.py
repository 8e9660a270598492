"""The disk cache keeps executables between processes, and survives a bad disk."""

import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import strict_plugin

from forking import fork_python
from support import run_command, unshare

PROGRAM = """
    import torch, torch_tpu
    for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
        assert torch.ones(3, dtype=dtype, device="tpu").sum().item() == 3
    print(torch.tpu.metrics()["compilations"], torch.tpu.metrics()["disk_cache_hits"])
"""


def compiled_and_loaded(**variables):
    return tuple(map(int, fork_python(PROGRAM, **variables).stdout.split()))


def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path):
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (4, 0)
    truncated, flipped, swapped, whole = sorted(tmp_path.rglob("*.xla"))
    truncated.write_bytes(truncated.read_bytes()[:-9])
    damaged = bytearray(flipped.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    flipped.write_bytes(damaged)
    swapped.write_bytes(whole.read_bytes())
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (3, 1)
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (0, 4)


def test_an_entry_for_another_topology_is_a_miss(tmp_path):
    for devices, expected in [(1, (4, 0)), (2, (4, 0)), (1, (0, 4))]:
        variables = {"TORCH_TPU_CACHE_DIR": tmp_path, "TORCH_TPU_CPU_DEVICES": devices}
        assert compiled_and_loaded(**variables) == expected


def test_the_default_is_the_xdg_folder_and_off_disables_it(tmp_path):
    compiled_and_loaded(TORCH_TPU_CACHE_DIR="off", XDG_CACHE_HOME=tmp_path)
    assert not list(tmp_path.iterdir())
    compiled_and_loaded(TORCH_TPU_CACHE_DIR="", XDG_CACHE_HOME=tmp_path)
    assert len(list((tmp_path / "torch_tpu").rglob("*.xla"))) == 4


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path / "file") == (4, 0)


def test_the_oldest_entries_go_when_the_folder_is_full(tmp_path):
    (folder := tmp_path / "executables").mkdir(mode=0o700)
    with (folder / "old.xla").open("wb") as file:
        file.truncate(3 << 30)  # The file is sparse, so it takes no room.
    (folder / "notes.txt").touch()
    compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path)
    assert not (folder / "old.xla").exists() and len(list(folder.iterdir())) == 5


def after_mounting(mounts, **variables):
    if subprocess.run([*unshare("mount"), "sh", "-c", mounts], capture_output=True).returncode != 0:
        pytest.skip("cannot mount")
    shell = f'{mounts} && exec "$@"'
    command = [
        *unshare("mount"),
        "sh",
        "-c",
        shell,
        "sh",
        sys.executable,
        "-c",
        textwrap.dedent(PROGRAM),
    ]
    return tuple(map(int, run_command(command, **variables).stdout.split()))


def test_another_version_of_the_plugin_misses(tmp_path):
    variables = strict_plugin.VARIABLES | {"TORCH_TPU_CACHE_DIR": tmp_path}
    counts = [compiled_and_loaded(STRICT_VERSION=version, **variables) for version in (1, 2, 1)]
    assert counts == [(4, 0), (4, 0), (0, 4)]


def test_another_processor_misses_and_a_read_only_disk_still_hits(tmp_path):
    compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path)
    other = tmp_path / "cpuinfo"
    other.write_text(Path("/proc/cpuinfo").read_text().replace(" sse2", ""))
    read_only = f"mount --bind {tmp_path} {tmp_path} && mount -o remount,bind,ro {tmp_path}"
    assert after_mounting(read_only, TORCH_TPU_CACHE_DIR=tmp_path) == (0, 4)
    elsewhere = f"{read_only} && mount --bind {other} /proc/cpuinfo"
    assert after_mounting(elsewhere, TORCH_TPU_CACHE_DIR=tmp_path) == (4, 0)


def test_a_full_disk_is_no_error(tmp_path):
    full = f"mount -t tmpfs -o size=4k,mode=700 none {tmp_path} && echo > {tmp_path}/filler"
    assert after_mounting(full, TORCH_TPU_CACHE_DIR=tmp_path) == (4, 0)


def test_a_writer_that_is_killed_leaves_no_entry(tmp_path):
    limit = """
    import resource, signal, torch, torch_tpu
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"""
    command = [sys.executable, "-B", "-c", textwrap.dedent(limit + PROGRAM)]
    run_command(command, status=-signal.SIGXFSZ, TORCH_TPU_CACHE_DIR=tmp_path)
    assert [path.stat().st_size for path in tmp_path.rglob("*.xla")] == [500]
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (4, 0)


def test_eight_processes_share_a_new_folder(tmp_path):
    folder = tmp_path / "new"
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: compiled_and_loaded(TORCH_TPU_CACHE_DIR=folder), range(8))
    assert list(map(sum, counts)) == [4] * 8
    assert len(list(folder.rglob("*.xla"))) == 4
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=folder) == (0, 4)


def test_the_folder_is_private_and_one_that_others_can_write_to_has_to_be_trusted(tmp_path):
    compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path)
    assert (tmp_path / "executables").stat().st_mode & 0o777 == 0o700
    (tmp_path / "executables").chmod(0o777)
    wary = fork_python(PROGRAM, TORCH_TPU_CACHE_DIR=tmp_path)
    assert wary.stdout.split() == ["4", "0"] and "TORCH_TPU_TRUST_CACHE" in wary.stderr
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_TRUST_CACHE=" ON ") == (0, 4)
