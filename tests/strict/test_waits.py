"""No call waits for work that it does not need."""

import pytest
import strict_plugin
import waits

from forking import fork


@pytest.mark.parametrize(
    "scenario",
    [
        waits.a_compilation_stops_no_other_thread,
        waits.a_wait_for_the_device_stops_no_other_thread,
        waits.events_and_copies_return_at_once,
        waits.a_held_update_is_launched_without_another_call,
        waits.blocks_compile_side_by_side_while_the_host_records,
        waits.a_long_compilation_shows_at_a_terminal_and_not_in_a_log,
    ],
)
def test_while_the_plugin_stalls(scenario):
    fork(scenario, **strict_plugin.VARIABLES, TORCH_TPU_CPU_DEVICES=2)
