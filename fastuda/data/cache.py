"""Arrays that are computed once, kept on disk and memory-mapped.

An entry is filled in chunks, each under its own lock and marked only once it is on disk. So any number of ranks or
jobs share the work, and a killed build continues where it stopped.
"""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike, NDArray

from fastuda.console import Advance, progress
from fastuda.errors import UnreadableImages

CACHE_VERSION = 1
CHUNK_ROWS = 1024
BATCH_ROWS = 64
SPARE_BYTES = 2**30

# Rows `start` to `stop` of an array.
Fill = Callable[[int, int], NDArray[Any]]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastuda"
    return Path(os.environ.get("FASTUDA_CACHE") or default) / f"v{CACHE_VERSION}"


def fingerprint(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()[:24]


def cached_array(
    title: str,
    *,
    owner: str,
    recipe: str,
    content: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    fill: Fill,
    batch_rows: int = BATCH_ROWS,
) -> NDArray[Any]:
    """The array that `recipe` makes from `content`, built with `fill` if need be.

    A new entry replaces what the same recipe made from earlier contents of the data set `owner`.
    Raises OSError(ENOSPC), before any work, if the array does not fit.
    """
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    entry = _reserve(fingerprint(owner), fingerprint(recipe, shape[1:]), content, shape[0] * row_bytes)
    chunk_rows = max(CHUNK_ROWS, batch_rows)
    missing = [start for start in range(0, shape[0], chunk_rows) if not (entry / f"{start}.done").exists()]
    unreadable: dict[str, str] = {}

    def build(chunk: range, advance: Advance) -> None:
        intact = True
        with (entry / "data").open("rb+") as file:
            for start in chunk[::batch_rows]:
                stop = min(start + batch_rows, chunk.stop)
                try:
                    rows = np.ascontiguousarray(fill(start, stop), dtype)
                    file.seek(start * row_bytes)
                    file.write(rows.data)
                except UnreadableImages as error:  # go on, so that one message names them all
                    unreadable.update(error.reasons)
                    intact = False
                advance(stop - start)
            file.flush()
            os.fsync(file.fileno())
        if intact:
            (entry / f"{chunk.start}.done").touch()

    with progress(title, sum(min(chunk_rows, shape[0] - start) for start in missing), "images") as advance:
        # First take the chunks that nobody holds; then wait for the rest.
        for timeout in (0, -1):
            for start in list(missing):
                chunk = range(start, min(start + chunk_rows, shape[0]))
                try:
                    with FileLock(entry / f"{start}.lock", timeout=timeout):
                        if (entry / f"{start}.done").exists():
                            advance(len(chunk))
                        else:
                            build(chunk, advance)
                except Timeout:
                    continue
                missing.remove(start)
    if unreadable:
        raise UnreadableImages(unreadable)
    return np.asarray(np.memmap(entry / "data", dtype, "r", shape=shape))


def _reserve(owner: str, recipe: str, content: str, size: int) -> Path:
    """Find or create an entry, with its disk space allocated."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} (FASTUDA_CACHE moves the cache)", str(folder)) from error
    with FileLock(folder / "lock"):
        for data in folder.glob(f"{recipe}-{content}-*/data"):
            if data.stat().st_size == size:
                return data.parent
            shutil.rmtree(data.parent)
        for outdated in folder.glob(f"{recipe}-*-{owner}"):
            shutil.rmtree(outdated, ignore_errors=True)

        entry = folder / f"{recipe}-{content}-{owner}"
        if size + min(size, SPARE_BYTES) > shutil.disk_usage(folder).free:
            raise OSError(errno.ENOSPC, f"No room for {size / 1e9:.2f} GB (FASTUDA_CACHE moves the cache)", str(folder))
        entry.mkdir(mode=0o700)  # it holds the user's images
        try:
            with (entry / "empty").open("wb") as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
        except OSError:
            shutil.rmtree(entry)
            raise
        (entry / "empty").rename(entry / "data")
        return entry
