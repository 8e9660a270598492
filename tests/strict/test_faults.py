"""Failures, lack of memory, Ctrl-C and exit, on the strict plugin."""

import sys
import textwrap
from pathlib import Path

import mixed_programs
import pytest
import strict_plugin

from forking import fork
from support import run_command


def run(scenario, **variables):
    return fork(run_scenario, scenario, **strict_plugin.VARIABLES, **variables).value


def run_scenario(name):
    # Importing the scenarios loads the strict plugin, which only this new process should do.
    import scenarios

    return getattr(scenarios, name)()


def test_a_failure_at_every_call_of_a_training_run(tmp_path):
    failures = run("a_failure_at_every_call", TORCH_TPU_CACHE_DIR=tmp_path / "cache")
    print(failures)
    assert failures > 100


@pytest.mark.parametrize(
    "scenario",
    [
        "a_late_failure_spares_what_it_did_not_write",
        "a_runtime_scalar_whose_upload_failed_is_uploaded_again",
        "weights_survive_a_backward_pass_that_fails_late",
        "a_deep_model_survives_a_block_that_fails_late",
        "a_first_run_that_fails_late_goes_on_in_parts",
        "a_failed_compilation_is_not_repeated",
        "an_op_whose_padded_form_fails_runs_exact",
        "an_op_that_fits_only_without_padding_runs_exact",
    ],
)
def test_a_failure_does_not_spread(scenario):
    run(scenario)


@pytest.mark.parametrize(
    "scenario",
    [
        "idle_executables_are_released",
        "memory_runs_out_while_uploading",
        "memory_runs_out_while_compiling",
        "memory_runs_out_while_running",
        "a_growing_cache_is_right_or_lost",
        "a_smaller_batch_is_found",
        "a_step_stays_in_two_programs_when_memory_is_short",
    ],
)
def test_running_out_of_memory(scenario):
    run(scenario)


def test_random_programs_with_injected_failures():
    fork(mixed_programs.check_all, range(100, 112), **strict_plugin.VARIABLES)


@pytest.mark.parametrize(
    "lacking",
    [
        "Device_MemoryStats Executable_GetCompiledMemoryStats Executable_Serialize",
        "Executable_DeserializeAndLoad Event_OnReady",
    ],
)
def test_a_plugin_may_lack_optional_calls(lacking, tmp_path):
    run("optional_calls_are_missing", STRICT_LACKS=lacking, TORCH_TPU_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("scenario", ["control_c_loses_nothing", "the_users_signal_handlers_stay"])
def test_signals(scenario):
    run(scenario)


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
    command = [sys.executable, "-W", "ignore", "-c", code]
    tests = Path(__file__).parents[1]
    process = run_command(command, status=3, PYTHONPATH=tests, **strict_plugin.VARIABLES)
    assert (process.stdout, process.stderr) == ("last words", "")
