"""Starting under torchrun on TPU hosts, with a mock in the place of libtpu."""

import shlex
import shutil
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
    assert start_rank_five(mock, kind, world) == "127.0.0.1:8477"
    assert_started_with(mock, 5, TPU_PROCESS_BOUNDS=bounds, TPU_HOST_BOUNDS=bounds, MOCK_HEARD="6")


def test_what_the_user_has_set_stays(mock):
    chosen = {"TPU_VISIBLE_CHIPS": "3", "TPU_PROCESS_PORT": "9000", "CLOUD_TPU_TASK_ID": "5"}
    assert start_rank_five(mock, "v5p", 12, TPU_TOPOLOGY="2x2x3", **chosen) == "127.0.0.1:9000"
    assert_started_with(mock, 5, TPU_PROCESS_BOUNDS="2,2,3", TPU_VISIBLE_DEVICES="3", **chosen)


def test_too_few_processes_for_the_chips_are_refused(mock):
    torchrun = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
    with pytest.raises(AssertionError, match="--nproc-per-node 8"):
        run_command([sys.executable, HERE / "mock_host.py", "v6e", "8"], **mock | torchrun)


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
