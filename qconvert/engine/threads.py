"""Running tiles on threads, and taking their results in order."""

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_Outcome: TypeAlias = "SimpleQueue[tuple[Any, BaseException | None]]"

# Each thread needs about 20 MB, and a disk cannot keep up with more than this many.
MOST_DEFAULT_THREADS = 32


def default_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use: those of its affinity mask, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # no such hierarchy, or a quota of `max`
            quota, period = (int(word) for name in files for word in (cgroup / name).read_bytes().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return min(cores, MOST_DEFAULT_THREADS)


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None
) -> Generator[Result, None, None]:
    """`map` on threads, which run only a few items ahead of the caller. Closing the generator stops them.

    `Executor.map` would take every item at once, and its futures hold the GIL five times as long as these queues.
    """
    count = threads or default_threads()
    jobs: SimpleQueue[tuple[Item, _Outcome] | None] = SimpleQueue()
    window: deque[_Outcome] = deque()
    stopping = False

    def work() -> None:
        while (job := jobs.get()) is not None and not stopping:
            try:
                job[1].put((function(job[0]), None))
            except BaseException as error:  # raised again in the caller's thread
                job[1].put((None, error))

    workers = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    remaining = iter(items)
    try:
        for worker in workers:
            worker.start()
        while True:
            for item in itertools.islice(remaining, count + count // 2 + 3 - len(window)):
                window.append(SimpleQueue())
                jobs.put((item, window[-1]))
            if not window:
                return
            result, error = window.popleft().get()
            if error is not None:
                raise error
            yield result
    finally:
        stopping = True
        for _ in workers:
            jobs.put(None)
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
