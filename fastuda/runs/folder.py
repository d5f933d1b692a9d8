"""Owning a run folder: never overwrite, and never share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fastuda.errors import FastudaError
from fastuda.runs import files


def holds_run(folder: Path) -> bool:
    """A config.toml alone may be the user's own recipe."""
    return (folder / files.STATE).is_file() and b'"resumed_from"' in (folder / files.STATE).read_bytes()


def check_folder(out: Path, resume: bool) -> None:
    if out.exists() and not out.is_dir():
        raise FastudaError(f"--out {out} is a file. Give a new folder.")
    if holds_run(out):
        if not resume:
            raise FastudaError(f"{out} already holds a run. Give another --out, or add --resume to continue it.")
    elif out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
        raise FastudaError(f"{out} is not empty and holds no run. Give a new folder as --out.")


@contextmanager
def own_folder(out: Path, resume: bool) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / files.LOCK).acquire(timeout=0)
    except Timeout:
        raise FastudaError(f"Another job is training in {out}. Wait for it, or give another --out.") from None
    with lock:
        check_folder(out, resume)
        yield
