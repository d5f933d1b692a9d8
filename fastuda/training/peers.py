"""When one process fails, all end with its error, even those waiting in a collective."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist
from accelerate import Accelerator

from fastuda.errors import FastudaError, Interrupted

POLL_SECONDS = 0.5


@contextmanager
def fail_together(accelerator: Accelerator) -> Iterator[None]:
    if accelerator.num_processes == 1:
        yield
        return
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    run = store.add(f"fastuda/runs/{accelerator.process_index}", 1)
    key = f"fastuda/failure/{run}"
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
        own = f"Process {accelerator.process_index}: {error}"
        first = own
        with suppress(dist.DistError):
            first = store.compare_set(key, "", own).decode()
        if first == own and not isinstance(error, FastudaError):
            raise
        raise FastudaError(first) from error
    finally:
        finished.set()
        watcher.join()
