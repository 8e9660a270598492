"""The profiler, utilization and traces."""

import json
import sys
import time

import pytest
import strict_plugin
import torch
import tpu_compiler
from jax.profiler import ProfileData
from torch.profiler import ProfilerActivity, profile

from forking import fork_python
from support import run_command
from torch_tpu import _C
from torch_tpu._plan._compiler import NO_NETWORK, OFFLINE

HOST_EVENTS = {"tpu::cut", "tpu::launch", "tpu::upload", "tpu::download"}


@pytest.mark.parametrize("activities", [None, [ProfilerActivity.CPU]])
@pytest.mark.usefixtures("exact_shapes")
def test_the_profiler_shows_compiles_executions_and_transfers(activities, tmp_path):
    torch.tpu.synchronize()
    _C.forget_executables()
    with profile(activities=activities) as profiler:
        for _ in range(3):
            x = torch.ones(500, 500).to("tpu")
            (x @ x).cpu()
    rows = {row.key: row for row in profiler.key_averages()}
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for names in (set(rows), {event["name"] for event in events}):
        assert names >= HOST_EVENTS and names & {"tpu::compile", "tpu::load"}
        assert ("tpu::execution" in names) == (activities is None)
    if activities is None:
        assert rows["tpu::execution"].count == 3
        assert rows["tpu::launch"].device_time_total == rows["tpu::execution"].device_time_total > 0
        assert "Self TPU" in profiler.key_averages().table()


def test_utilization_rises_with_work_and_falls_without():
    x = torch.ones(1024, 1024).to("tpu")
    (x @ x).cpu()
    start = time.monotonic()
    while time.monotonic() < start + 0.3:
        (x @ x).cpu()
    assert 0 < torch.tpu.utilization() <= 100
    time.sleep(1.1)
    assert torch.tpu.utilization() == 0


@pytest.mark.usefixtures("no_garbage")
def test_the_memory_summary():
    x = torch.empty(3 << 30, dtype=torch.uint8, device="tpu")
    allocated = torch.tpu.memory_summary().splitlines()[2].split()
    assert allocated[0] == "Allocated" and allocated[2] == "GiB"
    assert float(allocated[1]) == pytest.approx(x.nbytes / 2**30, abs=0.1)


def test_a_trace_needs_the_plugins_profiler(tmp_path):
    with pytest.raises(NotImplementedError, match=r"torch\.profiler"), torch.tpu.trace(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_trace_lies_where_xprof_looks(tmp_path):
    code = f"""
        import torch
        with torch.tpu.trace({str(tmp_path)!r}):
            torch.ones(2, device="tpu").sum()
    """
    fork_python(code, **strict_plugin.VARIABLES)
    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert trace.read_bytes() == b"\x22\x06strict"


@pytest.mark.needs_libtpu
def test_libtpus_own_profiler_writes_a_trace_that_xla_can_read(tmp_path):
    code = f"""
import pathlib
from torch_tpu import _C
topology = _C.Topology({str(tpu_compiler.LIBTPU)!r}, "v6e:1x1")
profiler = _C.Profiler({bytes(tpu_compiler.LIBTPU)!r})
topology.compile("func.func @main(%x: tensor<8xf32>) {{ return }}", [], 0)
pathlib.Path({str(tmp_path / "trace")!r}).write_bytes(profiler.stop())
"""
    run_command([*NO_NETWORK, sys.executable, "-c", code], **OFFLINE, TPU_LOG_DIR=tmp_path)
    planes = ProfileData.from_file(str(tmp_path / "trace")).planes
    assert any(list(line.events) for plane in planes for line in plane.lines)
