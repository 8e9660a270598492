"""Keeps a plan open until the threads and tasks that started within it have finished.

Otherwise an asynchronous save could write made-up values after the plan has stopped protecting
the user's files.
"""

import concurrent.futures
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.thread import _threads_queues as pool_threads
from contextlib import contextmanager
from typing import Any

from torch_tpu._patching import replacing

# The wait is limited, because some threads end only when the script stops them after the plan.
TIMEOUT_SECONDS = 60


def _wait_for(tasks: set[Future[Any]], threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    running_tasks = concurrent.futures.wait(tasks, TIMEOUT_SECONDS).not_done
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if running_tasks or any(thread.is_alive() for thread in threads):
        warnings.warn(
            "torch_tpu: a thread that began within the plan is still running, and what it saves "
            "from now on goes to real files. Wait for it before the plan's block ends",
            stacklevel=1,
        )


@contextmanager
def finishing_background_work() -> Iterator[None]:
    earlier, tasks = set(threading.enumerate()), set[Future[Any]]()
    submit = ThreadPoolExecutor.submit

    def submit_and_note(*arguments: Any, **options: Any) -> Future[Any]:
        task: Future[Any] = submit(*arguments, **options)
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    try:
        with replacing(ThreadPoolExecutor, "submit", submit_and_note):
            yield
    finally:
        # A pool's threads outlive their tasks, so we wait for the tasks instead. Like Python at
        # exit, we do not wait for daemon threads.
        new = set(threading.enumerate()) - earlier - set(pool_threads)
        _wait_for(tasks.copy(), [thread for thread in new if not thread.daemon])
