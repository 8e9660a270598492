"""Starting under torchrun on TPU hosts, with a mock in the place of libtpu."""

import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from strict_plugin import CPU_PLUGIN

from support import TORCHRUN, loopback_store, run_command, suite_variables, unshare
from torch_tpu import _C

HERE = Path(__file__).parent
HOST = socket.gethostname()
BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
INSECURE = "slicebuilder_use_insecure_grpc"
OWN_NETWORK = unshare("net", "mount")
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
for host in 0 1; do ip netns add host$host; done
ip link add wire netns host0 type veth peer name wire netns host1
for host in 0 1; do
  ip -n host$host address add 10.0.0.1$host/24 dev wire
  ip -n host$host link set wire up
  ip -n host$host link set lo up
done
"""


@pytest.fixture(scope="module")
def folder_with_the_mock(tmp_path_factory):
    (package := tmp_path_factory.mktemp("mock") / "libtpu").mkdir()
    (package / "__init__.py").touch()
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", "-I", CPU_PLUGIN.with_name("include")]
    run_command([*compiler, HERE / "mock_libtpu.cc", "-o", package / "libtpu.so"])
    return package.parent


@pytest.fixture
def mock(folder_with_the_mock, tmp_path):
    """Returns the variables under which mock_host.py finds the mock."""
    return suite_variables() | {
        "WRAPPED_PLUGIN": CPU_PLUGIN,
        "MOCK_REPORT": tmp_path / "rank",
        "PYTHONPATH": f"{folder_with_the_mock}:{HERE.parent}",
    }


def assert_started_with(mock, rank, **expected):
    lines = Path(f"{mock['MOCK_REPORT']}{rank}").read_text().split("\0")
    variables = dict(line.split("=", 1) for line in lines if line)
    assert {name: variables.get(name) for name in expected} == expected


def start_rank_five(mock, kind, world, **variables):
    """The test plays torchrun's agent and all the other ranks. Returns the address of rank 5."""
    agent = loopback_store()
    # A rank that has died would leave such a key behind.
    agent.set("torch_tpu/token/5", "stale")

    def be_rank(rank):
        store = dist.PrefixStore("torch_tpu", dist.TCPStore("127.0.0.1", agent.port))
        part = _C.unused_part(store, rank, world, timedelta(minutes=2))
        part.set(f"address/{rank}", f"host{rank // 4}:{8476 + rank % 4}")
        part.set(f"chip/{rank}", f"the chip of rank {rank}")
        part.set(f"plugin/{rank}", str(rank))
        return part

    torchrun = {
        "RANK": 5,
        "WORLD_SIZE": world,
        "LOCAL_RANK": 1,
        "LOCAL_WORLD_SIZE": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": agent.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    with ThreadPoolExecutor(world) as threads:
        parts = threads.map(be_rank, {*range(world)} - {5})
        run_command(
            [sys.executable, HERE / "mock_host.py", kind, "4"], **mock | torchrun | variables
        )
    return next(parts).get("address/5").decode()


@pytest.mark.parametrize(
    ("kind", "world", "bounds"),
    [("v6e", 32, "4,8,1"), ("v5p", 32, "2,4,4"), ("tpu7x", 8, "2,2,1,2")],
)
def test_a_slice_gets_its_usual_shape(mock, kind, world, bounds):
    assert start_rank_five(mock, kind, world) == f"{HOST}:8477"
    assert_started_with(mock, 5, TPU_PROCESS_BOUNDS=bounds, TPU_HOST_BOUNDS=bounds, MOCK_HEARD="6")


def test_variables_that_a_platform_sets_for_the_whole_host_become_the_ranks_own(mock):
    preset = {
        "TPU_PROCESS_ADDRESSES": "local",
        "TPU_PROCESS_PORT": 8471,
        "CLOUD_TPU_TASK_ID": 0,
        "TPU_VISIBLE_CHIPS": "4,5,6,7",
        "TPU_HOST_BOUNDS": "1,1,3",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }
    start_rank_five(mock, "v5p", 12, **preset)
    addresses = [f"host{rank // 4}:{8476 + rank % 4}" for rank in range(12)]
    addresses[5] = f"{HOST}:8472"
    assert_started_with(
        mock,
        5,
        TPU_PROCESS_ADDRESSES=",".join(addresses),
        TPU_PROCESS_PORT="8472",
        CLOUD_TPU_TASK_ID="5",
        TPU_VISIBLE_CHIPS="5",
        TPU_VISIBLE_DEVICES="5",
        TPU_HOST_BOUNDS="2,2,3",
        TPU_PROCESS_BOUNDS="2,2,3",
        TPU_CHIPS_PER_HOST_BOUNDS="1,1,1",
        SKIP_MEGASCALE_PJRT_CLIENT="true",
        LIBTPU_INIT_ARGS=f"{BARRIER}=false --{INSECURE}=true --undefok={INSECURE}",
    )


def test_rays_variables_and_the_users_flags_stay(mock):
    chosen = {"TPU_VISIBLE_CHIPS": "3", "LIBTPU_INIT_ARGS": f"--{INSECURE}=false {BARRIER}=true"}
    ray = {
        "TORCH_TPU_TOPOLOGY": "1,8,1",
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(f"pod:{9000 + rank}" for rank in range(8)),
        "MEGASCALE_NUM_SLICES": 2,
        "MEGASCALE_COORDINATOR_ADDRESS": "pod:8081",
        # Ray adds the local rank to the coordinator's port.
        "MEGASCALE_PORT": 8082,
    }
    assert start_rank_five(mock, "v6e", 16, IMPORTS_JAX=1, **chosen | ray) == "pod:9005"
    assert_started_with(mock, 5, TPU_PROCESS_BOUNDS="1,8,1", TPU_PROCESS_PORT="9005", **chosen)
    assert_started_with(mock, 5, MEGASCALE_COORDINATOR_ADDRESS="pod:8081", MEGASCALE_PORT="8083")


def test_a_rank_of_the_second_slice_gets_its_place_there(mock):
    start_rank_five(mock, "v6e", 8, MEGASCALE_NUM_SLICES=2, SKIP_MEGASCALE_PJRT_CLIENT="true")
    assert_started_with(
        mock,
        5,
        CLOUD_TPU_TASK_ID="1",
        TPU_PROCESS_BOUNDS="2,2,1",
        TPU_PROCESS_ADDRESSES=f"host1:8476,{HOST}:8477,host1:8478,host1:8479",
        MEGASCALE_SLICE_ID="1",
        MEGASCALE_COORDINATOR_ADDRESS="host0:8080",
        MEGASCALE_PORT="8082",
        MEGASCALE_DEBUG_PORT="8083",
        SKIP_MEGASCALE_PJRT_CLIENT=None,
    )


def test_one_process_gets_its_listed_chips_and_no_launch_barrier_from_jax(mock):
    command = [sys.executable, HERE / "mock_host.py", "v6e", "4"]
    run_command(command, **mock, TPU_VISIBLE_CHIPS="2", IMPORTS_JAX=1)
    assert_started_with(mock, 0, LIBTPU_INIT_ARGS=f" {BARRIER}=false", TPU_PROCESS_BOUNDS=None)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_are_started_without_torchrun_train_together(mock, method):
    command = [sys.executable, HERE / "mock_host.py", "v5e", "2"]
    run_command(command, **mock, START_METHOD=method, TPU_PROCESS_ADDRESSES="local")
    for rank in range(2):
        addresses = f"{HOST}:8476,{HOST}:8477"
        assert_started_with(
            mock, rank, TPU_VISIBLE_CHIPS=str(rank), TPU_PROCESS_ADDRESSES=addresses
        )


@pytest.mark.parametrize(
    ("chips", "variables", "message"),
    [
        (8, {}, "--nproc-per-node 8"),
        (4, {"TPU_VISIBLE_CHIPS": "0,1"}, "lists 2 chips, but this host has 4 processes"),
        (4, {"MEGASCALE_NUM_SLICES": 2, "MEGASCALE_SLICE_ID": 0}, "rank 5 belongs to slice 1"),
    ],
)
def test_a_start_that_would_hang_is_refused(mock, chips, variables, message):
    torchrun = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
    command = [sys.executable, HERE / "mock_host.py", "v6e", chips]
    assert message in run_command(command, status=1, **mock | torchrun | variables).stderr


def test_two_hosts_train_together(mock):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    trial = subprocess.run([*OWN_NETWORK, "sh", "-c", TWO_HOSTS], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"cannot make network namespaces: {trial.stderr}")

    launcher = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", "--master-addr=10.0.0.10"]
    script = [str(HERE / "mock_host.py"), "v6e", "2", "strategies:check_ddp"]
    first, second = (
        shlex.join(
            ["ip", "netns", "exec", f"host{host}", *launcher, f"--node-rank={host}", *script]
        )
        for host in (0, 1)
    )
    both = f"{TWO_HOSTS}\n{first} &\n{second}\nwait $!"
    run_command([*OWN_NETWORK, "sh", "-c", both], **mock, GLOO_SOCKET_IFNAME="wire")
    for rank in range(4):
        assert_started_with(
            mock,
            rank,
            CLOUD_TPU_TASK_ID=str(rank),
            TPU_VISIBLE_CHIPS=str(rank % 2),
            TPU_PROCESS_PORT=str(8476 + rank % 2),
            TPU_PROCESS_ADDRESSES="10.0.0.10:8476,10.0.0.10:8477,10.0.0.11:8476,10.0.0.11:8477",
            TPU_PROCESS_BOUNDS="2,2,1",
            TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
            MOCK_HEARD=str((rank + 1) % 4),
            MOCK_ERROR_CODE="5",  # PJRT's code for NOT_FOUND.
        )
