"""SIGTERM, SIGUSR1 and Ctrl-C ask the loop to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of the signal received, or 0."""
    received = 0

    def note(number: int, frame: object) -> None:
        nonlocal received
        received = number

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield lambda: received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
