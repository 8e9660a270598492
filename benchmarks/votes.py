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

VOTES = 30


def measure(ranks: int) -> None:
    # Only rank 0 talks to the others, so most of Gloo's connections are never needed.
    os.environ.update(TORCH_GLOO_LAZY_INIT="1", GLOO_SOCKET_IFNAME="lo", TORCH_TPU_TRANSPORT="xla")
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    import torch_tpu  # noqa: F401

    _install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, seconds = dist.HashStore(), []

    def be_rank(rank: int) -> None:
        dist.init_process_group(store=store, rank=rank, world_size=ranks)
        empty = torch.empty(0, device="tpu")
        for _ in range(VOTES):
            start = time.perf_counter()
            dist.all_reduce(empty)
            if rank == 0:
                seconds.append(time.perf_counter() - start)

    threads = [threading.Thread(target=be_rank, args=[rank]) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(f"| {ranks} | {sorted(seconds)[VOTES // 2] * 1e3:.1f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ranks", type=int, nargs="*", default=[2, 8, 64, 256])
    counts = parser.parse_args().ranks
    if len(counts) == 1:
        return measure(counts[0])
    print("| Ranks | One vote |\n|---|---|", flush=True)
    for count in counts:
        subprocess.run([sys.executable, __file__, str(count)], check=True)


if __name__ == "__main__":
    main()
