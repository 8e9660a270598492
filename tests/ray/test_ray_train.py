"""Ray Train, on a real local Ray that is told that this host has TPUs."""

import sys
from pathlib import Path

from support import run_command, suite_variables, unshare

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Ray asks a cloud metadata address when it starts, so it gets a network with loopback alone. The
# PID namespace ends all of Ray's processes when the script ends.
ISOLATED = [
    *unshare("net", "pid"),
    *("--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]
# Ray learns from these variables, which GKE sets, what kind of slice the host belongs to.
SLICE = {
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "TPU_TOPOLOGY": "1x1",
    "TPU_NAME": "test",
    "TPU_WORKER_ID": 0,
}


def test_ddp_resumes_after_a_worker_is_killed_and_matches_the_cpu(tmp_path):
    run_command(
        [*ISOLATED, sys.executable, HERE / "killed_worker.py", tmp_path],
        PYTHONPATH=f"{ROOT / 'build' / 'ray'}:{ROOT / 'examples'}",
        RAY_USAGE_STATS_ENABLED=0,
        # At their default priority, the workers hardly run on a busy machine.
        RAY_worker_niceness=0,
        **SLICE | suite_variables(),
    )
