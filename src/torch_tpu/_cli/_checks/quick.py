"""The checks of plain `doctor`, which all run in one child process."""

import copy
import faulthandler
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.testing import assert_close

from torch_tpu import _C, _distributed, _text, _tpu

# This prefix tells our results from whatever the plugin prints.
MARK = "result: "
SECONDS_PER_CHECK = 60


def devices() -> str:
    total = _text.size(_tpu.mem_get_info()[1])
    version = " ".join(_C.plugin_version().split())
    mesh = f" as the mesh {_text.mesh_shape(axes)}" if (axes := dict(_C.mesh_axes())) else ""
    count = _tpu.device_count() * math.prod(axes.values())
    return f"{count} x {_tpu.get_device_name()}{mesh}, {total}; platform {version}"


def transfers() -> None:
    for shape in ((), (0,), (7,), (1000, 3), (3, 1000), (5, 6, 7, 8), (1 << 22,)):
        x = torch.randn(shape)
        on_device, expected = x.to("tpu"), x.clone()
        x.zero_()  # Changing the source after `to` has returned must not change the copy.
        assert_close(on_device.cpu(), expected, rtol=0, atol=0)


def layouts() -> None:
    def views(x: torch.Tensor) -> list[torch.Tensor]:
        x[1::2, :, 1] += 1
        return [x.permute(2, 0, 1) * 2, x[:, 3, 1:] + 1, x.flatten(0, 1).t().contiguous()]

    x = torch.arange(130.0 * 9 * 3).view(130, 9, 3)
    assert_close(views(x.to("tpu")), views(x), check_device=False, rtol=0, atol=0)


def dtypes() -> None:
    integers = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
    inputs = [torch.arange(11).to(dtype) for dtype in integers + floats]
    results = [x * x + x for x in (x.to("tpu") for x in inputs)]
    assert_close(results, [x * x + x for x in inputs], check_device=False)


def donation() -> None:
    x = torch.ones(1 << 20).to("tpu")
    shared = x.clone()
    x.add_(1)
    assert (x.sum().item(), shared.sum().item()) == (2 << 20, 1 << 20), "an update reached a copy"
    _tpu.reset_peak_memory_stats()
    before = _tpu.memory_reserved()
    x.mul_(3)
    _tpu.synchronize()
    assert _tpu.max_memory_reserved() - before < x.nbytes, "an update in place took a new buffer"
    assert x[-1].item() == 6, "an update in place was lost"


def training() -> None:
    layers = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50)
    start, tokens = nn.Sequential(*layers), torch.randint(50, (65,))

    def train(device: str) -> list[float]:
        model, ids, losses = copy.deepcopy(start).to(device), tokens.to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(3):
            loss = nn.functional.cross_entropy(model(ids[:-1]), ids[1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert_close(train("tpu"), train("cpu"), rtol=1e-4, atol=0)


def disk_cache() -> None:
    x = torch.arange(13.0).to("tpu")
    for _ in range(2):
        _C.forget_executables()
        _tpu.reset_metrics()
        assert x.square().sum().item() == 650, "a program from disk gave a wrong result"
    assert _tpu.metrics()["compilations"] == 0, "a program was not found on disk"


def collective() -> str:
    size, store = min(_tpu.device_count(), 2), HashStore()

    def total_on(rank: int) -> list[float]:
        _tpu.set_device(rank)
        group = _distributed.new_group(store, rank, list(range(size)), timedelta(seconds=30))
        x = torch.full((3,), rank + 1.0, device=f"tpu:{rank}")
        group.allreduce([x]).wait()
        return x.tolist()

    with ThreadPoolExecutor(size) as ranks:
        assert_close(list(ranks.map(total_on, range(size))), [[2.0 * size - 1] * 3] * size)
    return f"among {size} of this process's devices"


WRONG = "Results on this plugin cannot be trusted."
# Maps each check to the advice that is printed if it fails.
CHECKS: dict[Callable[[], str | None], str] = {
    devices: "Only one process at a time can hold a chip: stop others, and check TORCH_TPU_PLUGIN.",
    transfers: WRONG,
    layouts: WRONG,
    dtypes: "Avoid the dtype that is named above.",
    donation: WRONG,
    training: "TORCH_TPU_MODE=blocking shows which op is at fault.",
    disk_cache: "TORCH_TPU_CACHE_DIR=off works without it.",
    collective: "TORCH_TPU_TRANSPORT=gloo works without the plugin's collectives, slowly.",
}


def main() -> None:
    torch.manual_seed(0)
    for check in CHECKS:
        faulthandler.dump_traceback_later(SECONDS_PER_CHECK, exit=True)
        start = time.perf_counter()
        try:
            remark = check()
        except Exception as error:
            print(f"{MARK}FAILED: {' '.join(str(error).split())}", flush=True)
            if check is devices:
                break
        else:
            outcome = f"ok in {_text.duration(time.perf_counter() - start)}"
            print(MARK + (f"{outcome}: {remark}" if remark else outcome), flush=True)
    faulthandler.cancel_dump_traceback_later()
