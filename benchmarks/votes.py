"""How the time of one vote among the ranks grows with their number.

The ranks are threads of this process, and talk to the arbiter over Gloo's sockets as processes do.
A collective on an empty tensor launches nothing, so it takes just one vote.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

VOTES = 30


def seconds_by_thread(name: str) -> dict[str, float]:
    """Returns the processor time of each thread that has this name."""
    threads = Path("/proc/self/task").iterdir()
    named = [thread for thread in threads if (thread / "comm").read_text().strip() == name]
    return {t.name: int((t / "schedstat").read_text().split()[0]) / 1e9 for t in named}


def seconds_of_rank_0() -> float:
    """Each rank has a thread for Gloo's sockets, and that of rank 0 is by far the busiest."""
    sockets = max(seconds_by_thread("gloo_tcp_loop").values())
    return sockets + sum(seconds_by_thread("tpu_arbiter").values())


def measure(ranks: int) -> None:
    # Only rank 0 talks to the others, so most of Gloo's connections are never needed.
    os.environ.update(TORCH_GLOO_LAZY_INIT="1", GLOO_SOCKET_IFNAME="lo", TORCH_TPU_TRANSPORT="xla")
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    import torch_tpu  # noqa: F401

    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, seconds, busy = dist.HashStore(), [], []

    def be_rank(rank: int) -> None:
        dist.init_process_group(store=store, rank=rank, world_size=ranks)
        empty = torch.empty(0, device="tpu")
        dist.all_reduce(empty)
        if rank == 0:
            busy.append(seconds_of_rank_0())
        for _ in range(VOTES):
            start = time.perf_counter()
            dist.all_reduce(empty)
            if rank == 0:
                seconds.append(time.perf_counter() - start)
        if rank == 0:
            busy.append(seconds_of_rank_0())
        dist.all_reduce(empty)

    threads = [threading.Thread(target=be_rank, args=[rank]) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    arbiter, everyone = (busy[1] - busy[0]) / VOTES, sorted(seconds)[VOTES // 2]
    print(f"| {ranks} | {arbiter * 1e3:.2f} | {everyone * 1e3:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ranks", type=int, nargs="*", default=[2, 8, 64, 256])
    counts = parser.parse_args().ranks
    if len(counts) == 1:
        return measure(counts[0])
    print("| Ranks | The arbiter's processor time, ms | All ranks, ms |\n|---|---|---|", flush=True)
    for count in counts:
        subprocess.run([sys.executable, __file__, str(count)], check=True)


if __name__ == "__main__":
    main()
