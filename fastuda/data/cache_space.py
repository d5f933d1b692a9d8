"""The cache's place on disk, and its limit. The entries that were used least recently go first."""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from filelock import FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import cache_home

CACHE_VERSION = 2
DEFAULT_LIMIT = "100GB"
SPARE_BYTES = 2**30
# Nothing of another name is ever deleted, since the user may have pointed the cache at a folder of their own.
ENTRY = re.compile(r"v\d+/[0-9a-f]{24}(-[0-9a-f]{24}){1,2}")
# Another job may still be filling an entry that was written to this recently.
BUSY_SECONDS = 300

_mapped: WeakValueDictionary[tuple[Path, int], object] = WeakValueDictionary()


class Usage(NamedTuple):
    folder: Path
    bytes: int
    limit: int


def cache_folder() -> Path:
    return cache_home() / f"v{CACHE_VERSION}"


def limit() -> int:
    written = os.environ.get("FASTUDA_CACHE_LIMIT") or DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(written))
    except ValidationError:
        raise FastudaError(f"FASTUDA_CACHE_LIMIT must be a size such as 50GB, not {written!r}.") from None


@contextmanager
def locked() -> Iterator[Path]:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} (FASTUDA_CACHE moves the cache)", str(folder)) from error
    with FileLock(folder / "lock"):
        yield folder


def mark_used(entry: Path, mapping: object) -> None:
    """This process keeps the entry for as long as `mapping` lives."""
    os.utime(entry)
    _mapped[entry, id(mapping)] = mapping


def _sizes() -> dict[Path, int]:
    """The entries of every version, the least recently used first."""
    home = cache_home()
    entries = [each for each in home.glob("v*/*-*/") if ENTRY.fullmatch(each.relative_to(home).as_posix())]
    return {entry: _size(entry) for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)}


def _size(entry: Path) -> int:
    size = 0
    for file in entry.iterdir():
        with suppress(FileNotFoundError):  # a lock that was just released
            size += file.stat().st_size
    return size


def _is_being_filled(entry: Path) -> bool:
    sums = entry / "sums"
    recent = sums.exists() and time.time() - sums.stat().st_mtime < BUSY_SECONDS
    return recent and bytes(8) in sums.read_bytes()


def remove(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)


def make_room(size: int) -> None:
    """For `size` more bytes. If that cannot be done, it raises OSError and removes nothing."""
    sizes, in_use = _sizes(), {entry for entry, _ in list(_mapped)}
    over_limit = sum(sizes.values()) + size - limit()
    over_disk = size + min(size, SPARE_BYTES) - shutil.disk_usage(cache_folder()).free
    excess, going = max(over_limit, over_disk), []
    for entry in sizes:
        if excess > 0 and entry not in in_use and not _is_being_filled(entry):
            going.append(entry)
            excess -= sizes[entry]
    if excess > 0 and size:
        way_out = "FASTUDA_CACHE_LIMIT raises its limit" if over_limit >= over_disk else "FASTUDA_CACHE moves it"
        raise OSError(errno.ENOSPC, f"No room in the cache for {size / 1e9:.2f} GB ({way_out})", str(cache_folder()))
    for entry in going:
        remove(entry)


def create(entry: Path, empty_files: Mapping[str, int], keys: bytes) -> None:
    """An entry with its disk space allocated. The keys come last, so that a half-made one counts as damaged."""
    make_room(sum(empty_files.values()) + len(keys))
    entry.mkdir(mode=0o700)  # it holds the user's images
    try:
        for name, size in empty_files.items():
            with (entry / name).open("wb") as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
        (entry / "keys").write_bytes(keys)
    except OSError:
        remove(entry)
        raise


def cache(clear: bool = False) -> Usage:
    """Where the cache is, its size and its limit. `clear` empties it first."""
    with locked():
        for entry in _sizes() if clear else ():
            remove(entry)
        return Usage(cache_home(), sum(_sizes().values()), limit())
