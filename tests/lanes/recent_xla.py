"""A CPU plugin that is built from a much newer XLA than the one that the package depends on."""

import os
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "recent-xla"
PATH = FOLDER / "lammps_jax_pjrt_cpu" / "pjrt_c_api_cpu_plugin.so"
# This XLA no longer has that one of the suite's flags, and aborts on a flag that it does not know.
REMOVED_FLAG = "--xla_cpu_use_fusion_emitters=false"


def obstacle():
    """Returns why the plugin cannot be used here, or None if it can."""
    if not PATH.exists():
        return "the recent CPU plugin is not installed: `make test-recent-xla` installs it"
    return None


def variables():
    flags = os.environ.get("XLA_FLAGS", "").replace(REMOVED_FLAG, "")
    return {"TORCH_TPU_PLUGIN": str(PATH), "XLA_FLAGS": flags}
