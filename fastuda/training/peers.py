"""Waiting and failing together, through the launcher's store and not through a collective."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count

import torch.distributed as dist

from fastuda.runtime.errors import FastudaError, Interrupted

POLL_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 24 * 3600

_meetings = count()


@cache
def _connect() -> dist.Store:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # torchrun keeps its store when it starts the processes again.
    return dist.PrefixStore(f"fastuda/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def wait_for_all() -> None:
    """Call after work that may take one process far longer than another: NCCL ends a collective after 10 minutes."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    store, key, started = _connect(), f"meeting/{next(_meetings)}", time.monotonic()
    store.add(key, 1)
    while store.add(key, 0) < dist.get_world_size():
        if (waited := time.monotonic() - started) > LONGEST_WAIT_SECONDS:
            raise FastudaError("Another process has not answered for a day. Start the run again with --resume.")
        time.sleep(min(POLL_SECONDS, 0.001 + waited / 10))


@contextmanager
def fail_together(rank: int, processes: int) -> Iterator[None]:
    """When one process fails, all end with its error, even those waiting in a collective."""
    if processes == 1:
        yield
        return
    store = _connect()
    run = store.add(f"runs/{rank}", 1)
    key = f"failure/{run}"
    finished = threading.Event()

    def watch() -> None:
        with suppress(dist.DistError):
            while not finished.wait(POLL_SECONDS):
                if store.check([key]):
                    print(f"Error: {store.get(key).decode()}", file=sys.stderr, flush=True)
                    os._exit(1)  # the main thread may be stuck in a collective

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        finished.set()
        own = f"Process {rank}: {error}"
        first = own
        with suppress(dist.DistError):
            first = store.compare_set(key, "", own).decode()
        if first == own and not isinstance(error, FastudaError):
            raise
        raise FastudaError(first) from error
    finally:
        finished.set()
        watcher.join()
