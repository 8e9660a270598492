"""Plans, `explain`, the profiler and `doctor` on a mesh."""

import json
import sys

import pytest
import strict_plugin
import torch
from mock_compiler import MockCompiler
from torch import nn

from forking import fork
from support import mesh_variables
from torch_tpu import _plan
from torch_tpu._cli import main
from torch_tpu._cli._checks import quick
from torch_tpu._journal import Entry
from torch_tpu._plan._collectives import Exchange, exchanges_in
from torch_tpu._tpu._explain import Explanation

WIDTH, TOKENS = 32768, 64
SCRIPT = f"""
import torch
model = torch.nn.Linear({WIDTH}, {WIDTH}, bias=False, device="tpu")
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones({TOKENS}, {WIDTH}, device="tpu")).square().mean().backward()
optimizer.step()
"""
HLO = """
%add (a: f32[], b: f32[]) -> f32[] {
  ROOT %sum = f32[] add(%a, %b)
}
%scatter (x: bf16[64,4]) -> bf16[8,4] {
  ROOT %r = bf16[8,4]{1,0} reduce-scatter(%x), replica_groups=mesh['a'=8] {'a'}, to_apply=%add
}
%body (x: f32[16]) -> f32[16] {
  ROOT %r = f32[16]{0} all-reduce(%x), replica_groups={{0,1},{2,3},{4,5},{6,7}}, to_apply=%add
}
ENTRY %main (x: bf16[64,4]) -> bf16[8,4] {
  %start = ((bf16[64,4]{1,0}), bf16[8,4]{1,0}) async-start(%x), calls=%scatter
  %done = bf16[8,4]{1,0} async-done(%start), calls=%scatter
  %loop = f32[16]{0} while(%y), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %g = (s8[2]{0}, s8[8]{0}) all-gather-start(%z), replica_groups=[2,4]<=[8], dimensions={0}
  %t = (f32[2], f32[2]) all-to-all(%u, %v), replica_groups=mesh['a'=8] {'a':(2)2}, metadata={}
  %p = pred[40]{0} collective-permute(%w), source_target_pairs={{0,1},{1,0},{2,2}}, metadata={}
}
"""


def command(*arguments):
    """Returns the exit status, and the topologies that the mock compiler was asked for."""
    topologies = []
    _plan.Compiler = lambda topology: topologies.append(topology) or MockCompiler(topology)
    sys.argv[1:] = map(str, arguments)
    return main(), topologies


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_a_job_that_is_too_large_for_one_chip_is_told_of_the_mesh(script):
    printed = fork(command, "plan", "--chip", "v5e", script).stdout
    assert printed.startswith("Does not fit on one v5e device") and "--mesh data=8" in printed


def test_a_chip_of_a_planned_mesh_has_an_eighth_of_the_memory_and_of_the_work(script):
    finished = fork(command, "plan", "--chip", "v5e", "--mesh", "all", "--json", script)
    plan, weight_bytes = json.loads(finished.stdout), 4 * WIDTH**2 // 8
    assert finished.value == (0, ["v5e:2x4"])
    assert plan["fits"] and plan["mesh"] == {"data": 8} and plan["sent_bytes"] is None
    assert plan["hbm_bytes"] == MockCompiler.memory_bytes and plan["weight_bytes"] == weight_bytes
    # The weight, its gradient and two moments.
    assert plan["peak_bytes"] == pytest.approx(4 * weight_bytes, rel=0.01)
    assert plan["largest"][0]["shape"] == [WIDTH // 8, WIDTH]
    assert plan["flops"] == 4 * WIDTH**2 * TOKENS / 8


def plan_on_four_chips():
    _plan.Compiler = MockCompiler
    with pytest.raises(ValueError, match="2 or 8"), torch.tpu.plan("tpu7x"):
        pass
    with pytest.raises(ValueError, match="world_size too"), torch.tpu.plan("v5p", world_size=2):
        pass
    # The second plan meets the parameters that the first has left behind.
    layers = []
    for _ in range(2):
        with torch.tpu.plan("v5p") as plan:
            assert torch.tpu.mem_get_info()[1] == 4 * MockCompiler.memory_bytes
            layers.append(nn.Linear(1024, 1024, bias=False, device="tpu"))
            layers[-1](torch.ones(8, 1024, device="tpu"))
    return str(plan)


def test_a_plan_names_its_mesh_and_refuses_one_that_no_host_has(script):
    printed = fork(plan_on_four_chips, **mesh_variables("data=2,model=2")).value
    assert printed.startswith("Fits on each of 4 v5p devices in the mesh data=2,model=2, with")
    for shape, reason in (("data=6", "a v5e host has 1, 4 or 8"), ("8", "a shape such as")):
        finished = fork(command, "plan", "--chip", "v5e", "--mesh", shape, script)
        assert finished.value == (2, []) and reason in finished.stderr


def test_collectives_cost_what_a_ring_sends():
    assert exchanges_in(HLO, chips=8) == {
        Exchange("reduce-scatter", "bf16", (8, 4), 7 * 64): 1,
        Exchange("all-reduce", "f32", (16,), 64): 3,
        Exchange("all-gather", "s8", (8,), 6): 1,
        Exchange("all-to-all", "f32", (2,), 4): 2,
        Exchange("collective-permute", "pred", (40,), 10): 1,
    }


def explain_and_profile(folder):
    layer, x = nn.Linear(256, 512, bias=False).to("tpu"), torch.ones(128, 256).to("tpu")
    with torch.tpu.explain() as report, torch.profiler.profile() as profiler:
        line = sys._getframe().f_lineno + 2
        for _ in range(2):
            y = layer(x)
            assert y.isfinite().all()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    assert 0 <= torch.tpu.utilization() <= 100
    return str(report), report.to_dict(), f"{__file__}:{line}"


def test_explain_names_the_line_that_gathers_a_weight_and_the_profiler_names_the_mesh(tmp_path):
    printed, data, place = fork(explain_and_profile, tmp_path, **mesh_variables("data=4")).value
    summary, *_, moved, split = printed.split("\n\n")
    assert "cut x2" in summary and "sharding" not in summary
    _, costliest, at = moved.splitlines()[:3]
    assert costliest.startswith("    1.00 MiB, x2: float32[") and "to (None, None)" in costliest
    assert at == f"        at {place}"
    assert split.splitlines()[1].startswith(f"    float32[512, 256] is (data, None), at {place}")
    assert {"sharding", "resharding"} < {entry["kind"] for entry in data["entries"]}

    trace = (tmp_path / "trace.json").read_text()
    executions = [e for e in json.loads(trace)["traceEvents"] if e["name"] == "tpu::execution"]
    assert len(executions) == 2 and "tpu:0 (mesh data=4)" in trace


def test_a_long_report_keeps_the_costliest_reshardings():
    report = Explanation()
    for kind in ("sharding", "resharding"):
        for rows in range(1, 31):
            count = 100 if rows == 1 else 1
            report.entries.append(Entry("a.py", 1, "", kind, f"int8[{rows}] ...", "", count, 0))
    _, moved, split = (section.splitlines()[1:] for section in str(report).split("\n\n"))
    assert moved[:3:2] == ["    100 B, x100: int8[1] ...", "    30 B, x1: int8[30] ..."]
    assert moved[20].startswith(f"    {sum(range(2, 22))} B, x20: 20 more")
    assert split[0] == "    int8[30] ..., at a.py:1" and split[20].startswith("    10 more")


def trace_a_sum(folder):
    with torch.tpu.trace(folder):
        total = torch.ones(256, 256).to("tpu").sum()
    return total.item()


def test_a_trace_is_written_on_a_mesh(tmp_path):
    variables = strict_plugin.VARIABLES | mesh_variables("data=2")
    assert fork(trace_a_sum, tmp_path, **variables).value == 256 * 256
    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert trace.read_bytes() == b"\x22\x06strict"


def test_the_doctor_passes_on_a_mesh():
    finished = fork(command, "doctor", **mesh_variables("data=2,model=2"))
    printed = finished.stdout
    assert finished.value[0] == 0 and printed.count(" ok in ") == len(quick.CHECKS) + 1, printed
    assert "Mesh            data=2,model=2\n" in printed and "TORCH_TPU_MESH=data=2" in printed
    assert "4 x XLA CPU plugin (not a TPU) as the mesh data=2,model=2" in printed
