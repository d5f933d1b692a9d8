"""Ordered work on background threads. Pillow, NumPy and DALI release the interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing import TimeoutError as PoolTimeout
from multiprocessing.pool import AsyncResult, ThreadPool

from fastuda.runtime.errors import FastudaError

STALL_SECONDS = 600


def cores() -> int:
    """This process's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map(work, items)`, a bounded distance ahead of the consumer. With no threads it runs inline."""
    if threads == 0:
        yield from map(work, items)
        return

    def guarded(item: Item) -> Result:
        try:
            return work(item)
        except SystemExit as error:  # would end the thread and leave the consumer waiting
            raise FastudaError("A loader worker died. Try again; in training, add --resume.") from error

    def collect(pending: "AsyncResult[Result]") -> Result:
        try:
            return pending.get(STALL_SECONDS)
        except PoolTimeout:
            raise FastudaError(
                f"A loader worker gave nothing for {STALL_SECONDS} s. Check the disk that holds the images, "
                "then try again; in training, add --resume."
            ) from None

    queue: deque[AsyncResult[Result]] = deque()
    with ThreadPool(threads) as pool:
        try:
            for item in items:
                queue.append(pool.apply_async(guarded, (item,)))
                if len(queue) > 2 * threads:
                    yield collect(queue.popleft())
            while queue:
                yield collect(queue.popleft())
        finally:
            # A thread still inside DALI or CUDA when the interpreter exits would crash it.
            for pending in queue:
                pending.wait(min(STALL_SECONDS, 5))
