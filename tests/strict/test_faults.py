"""Failures, lack of memory, Ctrl-C and exit, on the strict plugin."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import strict_plugin

from support import QUICK_COMPILES, environment_with, run_python

HERE = Path(__file__).parent
VARIABLES = strict_plugin.VARIABLES | {
    "PYTHONPATH": f"{HERE}:{HERE.parent}",
    "XLA_FLAGS": QUICK_COMPILES,
}


def run(*scenarios, **variables):
    code = "import faults\n" + "\n".join(f"faults.{scenario}()" for scenario in scenarios)
    return run_python(code, **VARIABLES, **variables).stdout


def test_a_failure_at_every_call_of_a_training_run(tmp_path):
    failures = int(run("a_failure_at_every_call", TORCH_TPU_CACHE_DIR=tmp_path / "cache"))
    print(failures)
    assert failures > 100


def test_a_failure_does_not_spread():
    run(
        "a_late_failure_spares_what_it_did_not_write",
        "a_number_whose_upload_failed_is_uploaded_again",
        "weights_survive_a_backward_pass_that_fails_late",
        "a_first_run_that_fails_late_goes_on_in_parts",
        "a_failed_compilation_is_not_repeated",
        "an_op_whose_padded_form_fails_runs_exact",
    )


def test_running_out_of_memory():
    phases = (f"memory_runs_out_while_{phase}" for phase in ("uploading", "compiling", "running"))
    others = "a_growing_cache_is_right_or_lost", "a_smaller_batch_is_found"
    run("idle_executables_are_released", *phases, *others)


def test_random_programs_that_meet_failures():
    run_python("import mixed_programs; mixed_programs.check_all(range(100, 112))", **VARIABLES)


@pytest.mark.parametrize(
    "lacking",
    [
        "Device_MemoryStats Executable_GetCompiledMemoryStats Executable_Serialize",
        "Executable_DeserializeAndLoad Event_OnReady",
    ],
)
def test_a_plugin_may_lack_optional_calls(lacking, tmp_path):
    run("optional_calls_are_missing", STRICT_LACKS=lacking, TORCH_TPU_CACHE_DIR=tmp_path)


def test_signals():
    run("control_c_loses_nothing")
    run("the_users_signal_handlers_stay")


EXITS = {
    "with work in flight": """
        strict_plugin.numbers().delay_microseconds = 200_000
        for _ in range(2):
            x.add_(1)
            torch.tpu.empty_cache()
    """,
    "during a compilation that was interrupted": """
        strict_plugin.numbers().compile_microseconds = 1_000_000_000
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with contextlib.suppress(KeyboardInterrupt):
            x.sum().item()
    """,
    "while daemon threads train and compile": """
        def work(grows):
            for step in itertools.count(2):
                weight = torch.ones(8, device="tpu", requires_grad=True)
                (weight ** (step if grows else 2)).sum().backward()
                weight.grad.cpu()

        for grows in (False, True):
            threading.Thread(target=work, args=(grows,), daemon=True).start()
        time.sleep(1)
    """,
}


@pytest.mark.parametrize("when", EXITS)
def test_exit_is_clean(when):
    start = """
import contextlib, itertools, os, signal, threading, time, torch, strict_plugin
x = torch.ones(3).to("tpu")
"""
    code = (
        f"{start}{textwrap.dedent(EXITS[when])}\nprint('last words', end='')\nraise SystemExit(3)"
    )
    process = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code],
        env=environment_with(**VARIABLES),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.returncode, process.stdout, process.stderr) == (3, "last words", "")
