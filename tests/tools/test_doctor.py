"""`python -m torch_tpu doctor --full`. `make test-doctor` runs the whole of it."""

import os
import resource
import socket
import sys
from pathlib import Path

import faulty_checks
import pytest
import torch

from forking import fork, fork_ranks
from support import suite_variables
from torch_tpu._cli import _child, _full, _secrets, main
from torch_tpu._cli._checks import Skipped, collectives, memory, ops, padding

HERE = Path(__file__).parent
SECRETS = {
    "HF_TOKEN": "hf_abcdefgh",
    "TPU_WORKER_HOSTNAMES": "first.internal,second.internal",
    "TORCH_TPU_UNHEARD_OF": "swordfish",
}


def doctor(*arguments):
    """Returns the exit status, and whether the command started the device in its own process."""
    _full.CHECKS["fails"] = _full.Check([faulty_checks.fails_and_leaks], "Set THIS=1.")
    _full.CHECKS["hangs"] = _full.Check([faulty_checks.hangs], "Set THAT=1.")
    sys.argv[1:] = ["doctor", *map(str, arguments)]
    return main(), torch.tpu.is_initialized()


def test_a_failure_gets_advice_hides_no_other_check_and_leaks_no_secret(tmp_path):
    file = tmp_path / "report.txt"
    arguments = "--full", "--only", "fails", "devices", "--report", file
    finished = fork(doctor, *arguments, PYTHONPATH=HERE, TPU_TOPOLOGY="2x2", **SECRETS)
    report = file.read_text()
    assert finished.value == (1, False)
    assert finished.stdout.startswith(report)
    assert "refused <hidden> at <hidden>" in report and "Set THIS=1." in report
    assert "in fails_and_leaks" in report
    assert "devices         ok in" in report
    assert torch.__version__ in report and "TPU_TOPOLOGY=2x2" in report
    for secret in ("hf_abcdefgh", "first.internal", "second.internal", "swordfish"):
        assert secret not in finished.stdout + finished.stderr


def test_each_hang_is_stopped_at_the_deadline(tmp_path):
    options = "--full", "--deadline", 1, "--report", tmp_path / "report.txt"
    finished = fork(doctor, *options, "--only", "hangs", "hangs", PYTHONPATH=HERE)
    assert finished.value == (1, False)
    assert finished.stdout.count("HUNG in") == finished.stdout.count("Set THAT=1.") == 2


def crash_one_rank():
    with _child.as_ranks(2, dict(os.environ)) as environments:
        # Python cannot start without its standard library.
        environments[1]["PYTHONHOME"] = os.devnull
        outcome = _child.run(faulty_checks.hangs, environments, seconds=200)
    with pytest.raises(ChildProcessError):
        os.wait()
    return outcome.status, outcome.remark


def test_a_rank_that_crashes_is_blamed_and_no_rank_is_left():
    assert fork(crash_one_rank, PYTHONPATH=HERE).value == ("CRASHED", "status 1")


def test_bad_options_are_refused_before_any_check(tmp_path):
    finished = fork(doctor, "--full", "--report", tmp_path / "missing" / "report.txt")
    assert finished.value[0] == 2 and "choose another --report" in finished.stderr
    assert fork(doctor, "--only", "devices").value[0] == 2


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("--xla_api_key=abc --xla_level=2", "--xla_api_key=<hidden> --xla_level=2"),
        ("https://me:pw@example.com/x", "https://<hidden>@example.com/x"),
        ("Authorization: Bearer abc", "Authorization: Bearer <hidden>"),
        ("10.0.0.2:8476,127.0.0.1:8477", "<hidden>:8476,127.0.0.1:8477"),
        ("/home/ada/x /home/adam on my-tpu-vm", "~/x /home/adam on <hidden>"),
        ("Linux-5.15.167.4 torch 2.13.0", "Linux-5.15.167.4 torch 2.13.0"),
    ],
)
def test_what_is_private_is_hidden(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "my-tpu-vm")
    assert _secrets.hide(text) == shown


def test_a_wrong_op_is_named_with_its_dtype(monkeypatch):
    wrong = {"skewed": lambda x, y: x + (x.device.type == "tpu"), "add": torch.add}
    monkeypatch.setattr(ops, "_ops_for", lambda dtype: wrong)
    with pytest.raises(AssertionError, match=r"^skewed in torch.complex64: [^\n]*$"):
        ops.complex64()


def test_padding_leaves_random_draws_unchanged():
    fork(padding.random_draws, **suite_variables())


def check_padding_and_expect_a_skip():
    with pytest.raises(Skipped):
        padding.values()


def test_a_setting_that_gets_round_a_check_skips_it():
    fork(check_padding_and_expect_a_skip, TORCH_TPU_BUCKETS="off")


def growth_while_running_out_of_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory.out_of_memory()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


@pytest.mark.measures_memory
def test_running_out_of_memory_spares_the_host():
    assert fork(growth_while_running_out_of_memory).value < 2 * memory.HOST_ALLOWANCE


def test_subgroups():
    assert fork_ranks(4, collectives.subgroups)[0].value == "[0, 1] [2, 3] [0, 2] [1, 3] [0, 3]"
