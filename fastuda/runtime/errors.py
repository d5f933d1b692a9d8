"""Errors that the user can act on. The CLI prints them without a traceback."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice

from fastuda.runtime.text import printable


class FastudaError(Exception):
    """A problem with the user's input or machine. The message names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UnreadableImages(FastudaError):
    """Images that cannot be decoded; `reasons` maps each path to its cause."""

    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons
        listed = some((f"{path} ({reason})" for path, reason in reasons.items()), len(reasons), limit=10)
        super().__init__(f"Cannot read {len(reasons)} image(s): {listed}. Restore or remove them, then try again.")


class Interrupted(FastudaError):
    """A run that saved its state and stopped on a signal. For Ctrl-C, it is a KeyboardInterrupt instead."""

    def __init__(self, signal_number: int, message: str) -> None:
        self.signal_number = signal_number
        super().__init__(message)


@contextmanager
def machine_errors(advice: str = "") -> Iterator[None]:
    """Turn a full disk, a lack of memory and unusable paths into errors that name the next step."""
    try:
        yield
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        full = f" Free some space, then try again{advice}." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise FastudaError(f"{error.strerror or error}{where}.{full}") from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise FastudaError(
            f"Out of memory. Free some and try again{advice}; or start a new run with a smaller --batch-size or "
            "--image-size, or with --freeze-backbone."
        ) from error


def one_line(error: BaseException) -> str:
    """A library's error for a message. The innermost cause says most, and its first line is the summary."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def some(items: Iterable[str], total: int, limit: int = 3) -> str:
    """The first few of `total` items, for a message."""
    shown = ", ".join(islice(items, limit))
    return shown if total <= limit else f"{shown} and {total - limit} more"


def unknown(kind: str, name: str, known: Iterable[str]) -> FastudaError:
    """The error for a mistyped name, with the likeliest correction."""
    choices = sorted(known)
    close = get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {some(choices, len(choices), limit=30)}."
    return FastudaError(f"Unknown {kind} {name!r}. {hint}")
