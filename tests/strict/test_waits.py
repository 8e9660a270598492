"""No call waits for work that it does not need."""

from pathlib import Path

import pytest
import strict_plugin

from support import run_python

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "scenario",
    [
        "a_compilation_stops_no_other_thread",
        "a_wait_for_the_device_stops_no_other_thread",
        "events_and_copies_return_at_once",
        "a_held_update_is_launched_without_another_call",
    ],
)
def test_while_the_plugin_stalls(scenario):
    run_python(
        f"import waits; waits.{scenario}()",
        **strict_plugin.VARIABLES,
        PYTHONPATH=f"{HERE}:{HERE.parent}",
        TORCH_TPU_CPU_DEVICES=2,
    )
