"""Ctrl-C on the command line. Everything on disk survives a kill, so outside training it ends the process at once.

An exception would not do: inside an import, a destructor or a C++ library it gives a traceback, or is lost.
"""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHOW_CURSOR = b"\x1b[?25h"  # a progress bar hides it

_scratch: list[Path] = []


@contextmanager
def removed_on_ctrl_c(path: Path) -> Iterator[None]:
    _scratch.append(path)
    try:
        yield
    finally:
        _scratch.remove(path)


def _exit(number: int, frame: object) -> None:
    for path in list(_scratch):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):
        os.write(2, (SHOW_CURSOR + b"\n") * os.isatty(2) + b"Interrupted.\n")
    os._exit(128 + number)


def exit_on_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit)
