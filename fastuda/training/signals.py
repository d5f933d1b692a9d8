"""SIGTERM, SIGUSR1 and Ctrl-C ask the loop to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastuda.runtime.errors import Interrupted

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of the signal received, or 0. A second Ctrl-C does not wait."""
    received = 0

    def note(number: int, frame: object) -> None:
        nonlocal received
        received = number
        if number == signal.SIGINT:
            signal.signal(number, previous[number])

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {int(number): signal.getsignal(number) for number in STOP_SIGNALS if in_main_thread}
    for number in previous:
        signal.signal(number, note)
    try:
        yield lambda: received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received == signal.SIGINT:  # too late for the loop to see
        signal.raise_signal(received)


def stopped(number: int, step: int) -> BaseException:
    message = f"Stopped after step {step} and saved. Add --resume to the same command to continue."
    return KeyboardInterrupt(message) if number == signal.SIGINT else Interrupted(number, message)
