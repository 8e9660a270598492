"""Compiles the programs for declared sizes in advance, and forbids compiling afterwards."""

import contextlib
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from torch_tpu import _C, _status
from torch_tpu._tpu import _devices, _precision

_Sizes = dict[str, int]
# Each compilation can take gigabytes of the host's memory.
_MOST_WORKERS = 8
_one_at_a_time = threading.RLock()


def warm_up(
    function: Callable[..., object], /, *, workers: int | None = None, **sizes: Iterable[int]
) -> None:
    """Compiles what ``function`` needs for every combination of the given sizes.

    Each keyword lists the sizes that one dimension can take. ``function`` gets one size for each
    keyword, and should do with inputs of those sizes all that the job will do, including its
    reads. It is called a few times for each bucket, and not for every size.

    The calls come from ``workers`` threads, so that their programs compile side by side. The
    threads have the caller's device, grad mode, autocast and precision. With ``workers=1``, the
    calling thread makes all calls, which suits a function that trains or keeps other state. That
    is the default in a distributed job. Otherwise there is a worker for each core, up to eight.

    Example::

        def serve(batch, length):
            ids = torch.ones(batch, length, dtype=torch.long).to("tpu")
            return model(ids).logits[:, -1].argmax(-1).cpu()

        torch.tpu.warm_up(serve, batch=range(1, 9), length=range(1, 513))
    """
    if not callable(function):
        raise TypeError(f"expected a function to call, but got {function!r}")
    if not sizes:
        raise TypeError("expected the sizes of at least one dimension, as in length=range(1, 513)")
    if workers is None:
        workers = _usual_workers()
    if operator.index(workers) < 1:
        raise ValueError(f"workers must be at least 1, but is {workers}")
    buckets = {name: _by_bucket(name, listed) for name, listed in sizes.items()}
    first_calls, calls = _first_calls(buckets), _calls(buckets)
    progress = _Progress(len(first_calls) + 2 * len(calls))

    with _warming_up():
        _run(function, first_calls, 1, progress)
        # The first round may find further dimensions that change, which outdates its programs.
        for _ in range(2):
            # A shape that has run exactly would otherwise keep its exact programs.
            _C.forget_programs()
            _run(function, calls, workers, progress)


def set_compilation_allowed(is_allowed: bool) -> None:
    """Chooses whether this process may compile programs. At first it may.

    While it may not, ops that need a new program raise a ``RuntimeError`` that names their line.
    Like other errors of the device, it is raised when a result is read, and tensors that were to
    be updated in place keep their values. Programs from the disk cache are still loaded.
    """
    if not isinstance(is_allowed, bool):
        raise TypeError(f"expected True or False, but got {is_allowed!r}")
    _C.set_compilation_allowed(is_allowed)


def is_compilation_allowed() -> bool:
    """Returns the latest choice of ``set_compilation_allowed()``."""
    return _C.is_compilation_allowed()


def _usual_workers() -> int:
    # All ranks have to call their collectives in one order.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _by_bucket(name: str, sizes: Iterable[int]) -> list[list[int]]:
    try:
        ordered = sorted({operator.index(size) for size in sizes})
    except TypeError as error:
        raise TypeError(f"{name} must be a range or a list of integers: {error}") from None
    if not ordered or ordered[0] < 1:
        raise ValueError(f"{name} must have at least one size, and none below 1")
    return [list(bucket) for _, bucket in itertools.groupby(ordered, _C.finest_bucket)]


def _first_calls(buckets: dict[str, list[list[int]]]) -> list[_Sizes]:
    """Returns two calls that differ in every size, which shows the dimensions that change."""
    pairs = {}
    for index, (name, groups) in enumerate(buckets.items()):
        sizes = list(itertools.chain(*groups))
        # PyTorch picks other ops for a size of 1, and sizes that are equal by chance can hide one.
        typical = [size for size in sizes if size > 2 + 8 * index] or sizes
        pairs[name] = (typical * 2)[:2] if len(typical) > 1 else (sizes * 2)[-2:]
    return [{name: pair[i] for name, pair in pairs.items()} for i in range(2)]


def _calls(buckets: dict[str, list[list[int]]]) -> list[_Sizes]:
    """Returns a call for the middle and for both ends of each combination of buckets.

    A size at an end can have programs of its own, since a model may use that size plus or minus 1.
    """
    combinations = list(itertools.product(*buckets.values()))
    picks: list[Callable[[list[int]], int]] = [lambda sizes: sizes[len(sizes) // 2], min, max]
    calls = [tuple(map(pick, combination)) for pick in picks for combination in combinations]
    return [dict(zip(buckets, call, strict=True)) for call in dict.fromkeys(calls)]


@contextlib.contextmanager
def _warming_up() -> Iterator[None]:
    with _one_at_a_time:
        was_warming_up = _C.set_warming_up(True)
        try:
            yield
        finally:
            _C.set_warming_up(was_warming_up)
            _status.show("")


class _Progress:
    def __init__(self, calls: int) -> None:
        self.calls = calls
        self.done = 0
        self.earlier_compilations = _C.metrics()["compilations"]
        self.show()

    def advance(self) -> None:
        self.done += 1
        self.show()

    def show(self) -> None:
        compiled = _C.metrics()["compilations"] - self.earlier_compilations
        _status.show(
            f"torch_tpu: warming up, call {self.done} of {self.calls}, {compiled} compiled"
        )


def _run(
    function: Callable[..., object], calls: list[_Sizes], workers: int, progress: _Progress
) -> None:
    if workers == 1:
        for sizes in calls:
            _call(function, sizes)
            progress.advance()
        return
    pool = ThreadPoolExecutor(workers, "torch_tpu warm-up")
    call = _in_this_threads_modes(_call)
    try:
        for future in as_completed([pool.submit(call, function, sizes) for sizes in calls]):
            future.result()
            progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)


def _call(function: Callable[..., object], sizes: _Sizes) -> None:
    # The ops of a result that has been deleted would not run.
    result = function(**sizes)
    _devices.synchronize()
    del result


def _in_this_threads_modes(function: Callable[..., None]) -> Callable[..., None]:
    device = _devices.current_device()
    infers, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    dtype, autocasts = torch.get_autocast_dtype("tpu"), torch.is_autocast_enabled("tpu")
    level = _precision.level_of_this_thread()

    def call(*arguments: object) -> None:
        with (
            _devices.device(device),
            torch.inference_mode(infers),
            torch.set_grad_enabled(has_grad),
            torch.autocast("tpu", dtype, autocasts),
            _precision.precision(level) if level else contextlib.nullcontext(),
        ):
            function(*arguments)

    return call
