"""Reports of what is slow, and programs with their source lines."""

import inspect
import pprint
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from forking import fork_python
from support import buckets, fallback
from torch_tpu import _C


@pytest.fixture(autouse=True)
def nothing_is_compiled():
    torch.tpu.synchronize()
    _C.forget_executables()


def line_of(text):
    lines, start = inspect.getsourcelines(inspect.stack()[1].frame)
    return start + next(i for i, line in enumerate(lines) if text in line)


def programs(report):
    return [entry for entry in report.entries if entry.kind in ("compile", "load")]


@pytest.mark.alone
def test_each_kind_is_listed_under_its_line_and_the_slowest_line_comes_first():
    layer = torch.nn.Linear(3, 3).to("tpu")
    with torch.tpu.explain() as report, fallback("allow"):
        for _ in range(2):
            loss = layer(torch.ones(5, 3, device="tpu")).sum()
            loss.backward()
            loss.item()
        torch.linalg.eig(layer.weight.detach())
    found = {(entry.kind, entry.line, entry.detail): entry.count for entry in report.entries}
    assert found["cut", line_of("backward"), "a backward pass ends"] == 2
    assert found["read", line_of("item"), "float32[]"] == 2
    cause = "aten::linalg_eig: the tpu device has no lowering for it"
    assert found["fallback", line_of("eig"), cause] == 1
    assert programs(report) and {entry.file for entry in report.entries} == {__file__}

    def seconds_at(line):
        return sum(entry.seconds for entry in report.entries if entry.line == int(line))

    times = [seconds_at(line) for line in re.findall(r"test_explain\.py:(\d+)", str(report))]
    assert len(times) == 3 and times == sorted(times, reverse=True)


CHANGES = {
    "dimension 1 of the input to `cat` went from 17 to 18": lambda new: torch.cat(
        [torch.ones(2, 17 + new).to("tpu")] * 2
    ),
    "the input to `sinh` went from float32[3] to float64[3]": lambda new: (
        torch.ones(3, dtype=torch.double if new else torch.float).to("tpu").sinh()
    ),
    "the argument `exponent` of `pow` went from 5 to 6": lambda new: (
        torch.ones(3).to("tpu") ** (5 + new)
    ),
    "dimension 0 of the result of `eye` went from 3 to 4": lambda new: torch.eye(
        3 + new, 5, device="tpu"
    ),
    "the inputs to `cat` went from 5 to 6 tensors": lambda new: torch.cat(
        [torch.ones(1).to("tpu")] * (5 + new)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.alone
def test_a_recompile_says_what_changed_and_what_to_try(change):
    with buckets("off"), torch.tpu.explain() as report:
        for new in (0, 1):
            CHANGES[change](new).cpu()
    (entry,) = (entry for entry in programs(report) if entry.detail == change)
    assert change in str(report) and f"Try: {entry.advice}" in str(report)
    assert entry.line < line_of("def ")


@pytest.mark.alone
def test_other_ops_are_named():
    with torch.tpu.explain() as report:
        for last in (torch.sin, torch.cos):
            x = torch.ones(3).to("tpu")
            for _ in range(9):
                x = x.atan()
            last(x).cpu()
    assert "after 9 ops came `cos`, where `sin` came before" in str(report)


def test_a_library_is_named_beside_the_line_that_called_it():
    with torch.tpu.explain() as report:
        pprint.pformat(torch.ones(2, device="tpu"))
    assert {entry.file for entry in report.entries} == {__file__}
    assert all("pprint.py:" in entry.inside for entry in report.entries)


def test_nothing_is_recorded_after_the_block():
    with torch.tpu.explain() as report:
        pass
    torch.ones(1, device="tpu").item()
    assert report.entries == [] and str(report).startswith("Nothing")


def test_a_job_that_keeps_compiling_is_warned_once():
    code = """
        import warnings, torch, torch_tpu
        warnings.simplefilter("always")
        x = torch.ones(3).to("tpu")
        for exponent in range(4, 90):
            (x ** exponent).cpu()
    """
    warned = fork_python(code, TORCH_TPU_BUCKETS="off").stderr
    assert warned.count("keeps compiling") == 1 and "`exponent` of `pow`" in warned


def test_a_job_that_compiles_only_now_and_then_is_not_warned():
    code = """
        import torch, torch_tpu
        x = torch.ones(3).to("tpu")
        for exponent in range(4, 50):
            for _ in range(1100 if exponent == 30 else 1):
                (x ** exponent).cpu()
    """
    assert "keeps compiling" not in fork_python(code, TORCH_TPU_BUCKETS="off").stderr


def disagree_on_a_shape():
    x = torch.ones(4).to("tpu")
    with torch.tpu.explain() as report:
        dist.barrier()
        dist.all_reduce(x)
        total = x.repeat(1 + dist.get_rank()).sum().item()
        dist.barrier()
    assert total == 8 * (1 + dist.get_rank())
    heading, place, reason, note = str(report).rpartition("\n\n")[2].splitlines()
    assert heading.startswith("Collectives that ran on their own")
    assert place.startswith(f"    From {__file__}:{line_of('all_reduce')}")
    assert re.match(r" +x\d: rank \d has other ops, shapes or live tensors than rank \d", reason)
    assert "same ops" in note and "unfused x" not in str(report)


def test_ranks_that_disagree_are_told_where_and_why(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "distributed")
    from ranks import on_threads

    on_threads(2, disagree_on_a_shape)


ODD_NAME = 'a "b" \\c\nд.py'


def test_a_dump_has_source_lines_which_are_no_part_of_a_programs_key(tmp_path):
    code = f"""
        import torch, torch_tpu
        source = "x = torch.ones(3, device='tpu')\\nassert x.exp().sum() > 8"
        exec(compile(source, {ODD_NAME!r}, "exec"))
        with torch.tpu.explain() as report:
            exec(compile("\\n" + source, {ODD_NAME!r}, "exec"))
        assert torch.tpu.metrics()["compilations"] == 1
        assert report.entries[0].file == {ODD_NAME!r}
        print(report)
    """
    printed = fork_python(code, TORCH_TPU_DUMP=tmp_path / "new").stdout
    (program,) = (tmp_path / "new").iterdir()
    assert r"""loc("exp"("a \"b\" \\c\0Aд.py":2:0))""" in program.read_text()
    assert r"""a "b" \c\nд.py:3""" in printed
