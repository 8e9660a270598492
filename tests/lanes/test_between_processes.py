"""XLA's collectives between ranks that are processes, as on a TPU. See gloo_plugin.py."""

import os
import subprocess
from pathlib import Path

import collectives
import pytest
import strategies
from ranks import checks_in, for_each, run_as_process

from forking import fork_ranks
from torch_tpu import _C


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    library = tmp_path_factory.mktemp("loader") / "loader.so"
    source = Path(__file__).with_name("loader.cc")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def on_plugins(loader, tmp_path_factory):
    """Gives a function that calls `function(plugin, *arguments)` on each of `count` ranks."""

    def run(count, function, *arguments):
        from jaxlib import _jax

        # jaxlib aborts a rank that loses the coordinator, so the coordinator outlives all ranks.
        address = f"unix:{tmp_path_factory.mktemp('xla')}/socket"
        coordinator = _jax.get_distributed_runtime_service(address, count)
        try:
            fork_ranks(count, be_rank, loader, address, function, arguments, JAX_PLATFORMS="cpu")
        finally:
            coordinator.shutdown()

    return run


def be_rank(loader, coordinator, function, arguments):
    from gloo_plugin import Plugin

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    plugin = Plugin(coordinator, size - 1 - rank, size)
    plugin.install(loader)
    function(plugin, *arguments)
    plugin.store.shutdown()


def run_checks(plugin, *checks):
    run_as_process(checks)
    assert plugin.launches, "no collective has reached XLA"


def save_programs_of(plugin, folder, *checks):
    def start_saving():
        _C.save_programs_in(str(folder))

    run_checks(plugin, start_saving, *checks)


def launch_with_wrong_ids(plugin):
    groups = [tuple(plugin.devices)]
    plugin.check_launch(groups, 7, checksum=1)
    with pytest.raises(ValueError, match="launch id 0"):
        plugin.check_launch(groups, 0, checksum=1)
    with pytest.raises(ValueError, match=r"launch ids .* differ"):
        plugin.check_launch(groups, 1 + plugin.device.id, checksum=1)
    with pytest.raises(ValueError, match="programs differ"):
        plugin.check_launch(groups, 7, checksum=plugin.device.id)


def test_the_plugin_refuses_wrong_launch_ids(on_plugins):
    on_plugins(2, launch_with_wrong_ids)


def test_each_kind_of_collective_and_subgroups(on_plugins, tmp_path):
    checks = collectives.check_each_kind, collectives.check_subgroups
    on_plugins(4, save_programs_of, tmp_path, *checks)
    # The program of two ranks has all four replicas. Three ranks do not divide the slice.
    texts = "".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert "tensor<2x2xi64>" in texts and "tensor<1x3xi64>" in texts
    assert "tensor<1x2xi64>" not in texts


def test_ddp(on_plugins):
    on_plugins(2, run_checks, strategies.check_ddp)


@pytest.mark.whole_lane
@pytest.mark.parametrize("count", [3, 4])
def test_all_collectives(on_plugins, count):
    on_plugins(count, run_checks, *checks_in(collectives))


@pytest.mark.whole_lane
@for_each(*strategies.EAGER, strategies.check_fsdp_in_mixed_precision, *strategies.COMPILED)
def test_strategies(on_plugins, check):
    on_plugins(2, run_checks, check)


@pytest.mark.whole_lane
def test_fsdp_with_tensor_parallelism(on_plugins):
    on_plugins(4, run_checks, strategies.check_fsdp_with_tensor_parallelism)
