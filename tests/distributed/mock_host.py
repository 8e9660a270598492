"""A process on a host that seems to have chips: mock_host.py KIND COUNT [MODULE:FUNCTION...].

The process saves the variables that libtpu would have started with, and then runs the checks.
"""

import os
import pkgutil
import subprocess
import sys

import _torch_tpu_probe

kind, count, *checks = sys.argv[1:]
_torch_tpu_probe.tpu_kind = lambda: kind
_torch_tpu_probe.count_tpu_devices = lambda: int(count)

import torch  # noqa: E402

assert torch.tpu.device_count() == int(os.environ["LOCAL_WORLD_SIZE"])
# Both names lead to the process's one chip.
assert torch.ones(2, device="tpu").to(f"tpu:{os.environ['LOCAL_RANK']}").sum().item() == 2
# os.environ does not show the variables that C++ has set, but a child inherits them.
with open(os.environ["MOCK_REPORT"] + os.environ["RANK"], "w") as report:  # noqa: PTH123
    subprocess.run(["env", "-0"], stdout=report, check=True)

if checks:
    import ranks

    ranks.run_as_process(map(pkgutil.resolve_name, checks))
