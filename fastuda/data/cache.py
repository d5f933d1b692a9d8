"""Rows that are computed once for each image, kept on disk and memory-mapped.

A row is found by its recipe and its key, in whichever entry holds it, so only new images need new rows. It counts only
if its checksum holds. That one rule covers a damaged file, a killed build, and a build that another job is still doing.
"""

import errno
import hashlib
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike, NDArray

from fastuda.data import cache_space
from fastuda.data.index import Integers
from fastuda.runtime.console import Advance, progress
from fastuda.runtime.errors import UnreadableImages
from fastuda.runtime.threads import cores, prefetch

CHUNK_ROWS = 1024  # under one lock
BATCH_ROWS = 64
# Each entry in use holds a file open. Past this many, the rows of the smallest are made again, together.
MOST_ENTRIES = 16

Keys = NDArray[np.uint64]
# The rows at these positions among the keys.
Fill = Callable[[Integers], NDArray[Any]]


def fingerprint(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()[:24]


@dataclass(frozen=True)
class Rows:
    """Row `n` is `arrays[parts[n]][slots[n]]`."""

    arrays: list[NDArray[Any]]
    parts: Integers
    slots: Integers

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Rows":
        return cls([array], np.zeros(len(array), np.int64), np.arange(len(array)))

    def __getitem__(self, row: int) -> NDArray[Any]:
        found: NDArray[Any] = self.arrays[self.parts[row]][self.slots[row]]
        return found

    def gather(self) -> NDArray[Any]:
        whole = np.empty((len(self.slots), *self.arrays[0].shape[1:]), self.arrays[0].dtype)
        for part, array in enumerate(self.arrays):
            whole[self.parts == part] = array[self.slots[self.parts == part]]
        return whole


class _Entry:
    """A folder with a file of keys, one of rows and one of their checksums. Its name ends in the keys' hash."""

    def __init__(self, folder: Path, keys: Keys, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.folder, self.keys = folder, keys
        self.rows = np.asarray(np.memmap(folder / "rows", dtype, "r", shape=(len(keys), *shape)))
        self.bytes = self.rows.reshape(len(keys), -1).view(np.uint8)
        self.sums = np.asarray(np.memmap(folder / "sums", np.uint64, "r", shape=keys.shape))
        cache_space.mark_used(folder, self.rows.base)

    def _sum(self, slot: int, content: NDArray[np.uint8]) -> int:
        return 1 << 32 | zlib.crc32(content, int(self.keys[slot]) & 0xFFFFFFFF)  # never 0, which is a row not yet made

    def unsound(self, slots: Integers) -> Integers:
        sums = zip(slots.tolist(), self.sums[slots].tolist(), strict=True)
        return slots[[not stored or stored != self._sum(slot, self.bytes[slot]) for slot, stored in sums]]

    def write(self, slots: Integers, rows: NDArray[Any]) -> None:
        contents = np.ascontiguousarray(rows, self.rows.dtype).reshape(len(slots), -1).view(np.uint8)
        sums = np.array(list(map(self._sum, slots.tolist(), contents)), np.uint64)
        # Through files and not the maps, so that a full disk is an error and not a crash.
        for name, values in (("rows", contents), ("sums", sums)):
            with (self.folder / name).open("rb+") as file:
                for run in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots) != 1) + 1):
                    file.seek(int(slots[run[0]]) * values[0].nbytes)
                    file.write(values[run[0] : run[-1] + 1].data)


def cached_rows(
    title: str,
    *,
    recipe: str,
    keys: Keys,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    fill: Fill,
    batch_rows: int = BATCH_ROWS,
    or_in_memory: bool = True,
    turns: Integers | None = None,
) -> Rows:
    """A row of `shape` for each key. `recipe` names all else that the rows depend on, and `fill` makes missing ones.

    Rows that the cache has no room for are kept in memory or, without `or_in_memory`, raise OSError before any work.
    `turns` gives each key its place in the order of the work, for data that is best read from start to end.
    """
    distinct, first, places = np.unique(keys, return_index=True, return_inverse=True)
    try:
        entries, parts, slots = _reserve(fingerprint(recipe, shape, np.dtype(dtype)), distinct, shape, dtype)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not or_in_memory:
            raise
        return Rows.of(uncached_rows(title, np.empty((len(keys), *shape), dtype), fill, batch_rows))

    chunks, turn = [], slots if turns is None else turns[first]
    for part, entry in enumerate(entries):
        own = np.flatnonzero(parts == part)
        own = own[np.argsort(turn[own])]
        cuts = np.flatnonzero(np.diff(turn[own] // CHUNK_ROWS)) + 1
        chunks += [(entry, slots[each], int(turn[each[0]]) // CHUNK_ROWS) for each in np.split(own, cuts)]
    to_build = []
    with progress("Checking the cache", len(distinct), "images") as advance:
        checked = prefetch(lambda chunk: chunk[0].unsound(chunk[1]), chunks, min(cores(), 8))
        for (entry, wanted, number), unsound in zip(chunks, checked, strict=True):
            to_build += [(entry, unsound, number)] if len(unsound) else []
            advance(len(wanted))
    _build(title, to_build, lambda some_keys: fill(first[np.searchsorted(distinct, some_keys)]), batch_rows)
    return Rows([entry.rows for entry in entries], parts[places], slots[places])


def _reserve(
    recipe: str, keys: Keys, shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[list[_Entry], Integers, Integers]:
    """Entries that have a place for each of the sorted `keys`, with each key's entry and slot."""
    row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    entries: list[_Entry] = []
    parts, slots = np.full(len(keys), -1), np.zeros(len(keys), np.int64)

    def use(folder: Path, held: Keys) -> None:
        missing = np.flatnonzero(parts < 0)
        found = np.searchsorted(held, keys[missing]).clip(max=len(held) - 1)
        if (there := held[found] == keys[missing]).any():
            parts[missing[there]], slots[missing[there]] = len(entries), found[there]
            entries.append(_Entry(folder, held, shape, dtype))

    with cache_space.locked() as home:
        stored = {folder: _stored_keys(folder, row_bytes) for folder in home.glob(f"{recipe}-*")}
        for folder, held in sorted(stored.items(), key=lambda item: (-len(item[1]), item[0])):
            if not len(held):
                cache_space.remove(folder)
            elif len(entries) < MOST_ENTRIES - 1:
                use(folder, held)
        new = keys[parts < 0]
        folder = home / f"{recipe}-{fingerprint(new)}"
        if len(new) and not folder.exists():
            cache_space.create(folder, {"rows": len(new) * row_bytes, "sums": new.nbytes}, new.tobytes())
        if len(new):
            use(folder, new)
        cache_space.make_room(0)
    return entries, parts, slots


def _stored_keys(folder: Path, row_bytes: int) -> Keys:
    """Empty if the entry is damaged."""
    try:
        keys = np.fromfile(folder / "keys", np.uint64)
        sizes = [(folder / name).stat().st_size for name in ("rows", "sums")]
    except FileNotFoundError:
        return np.empty(0, np.uint64)
    return (
        keys if folder.name.endswith(fingerprint(keys)) and sizes == [len(keys) * row_bytes, keys.nbytes] else keys[:0]
    )


def _fill_each(
    batches: Iterable[Integers], fill: Callable[[Integers], None], advance: Advance, unreadable: dict[str, str]
) -> None:
    for batch in batches:
        try:
            fill(batch)
        except UnreadableImages as error:  # go on, so that one message names them all
            unreadable.update(error.reasons)
        advance(len(batch))


def _batches(rows: Integers, size: int) -> list[Integers]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def uncached_rows(title: str, array: NDArray[Any], fill: Fill, batch_rows: int) -> NDArray[Any]:
    unreadable: dict[str, str] = {}
    with progress(title, len(array), "images") as advance:
        batches = _batches(np.arange(len(array)), batch_rows)
        _fill_each(batches, lambda rows: array.__setitem__(rows, fill(rows)), advance, unreadable)
    if unreadable:
        raise UnreadableImages(unreadable)
    return array


def _build(
    title: str, chunks: list[tuple[_Entry, Integers, int]], fill: Callable[[Keys], NDArray[Any]], batch_rows: int
) -> None:
    unreadable: dict[str, str] = {}

    def try_chunk(entry: _Entry, slots: Integers, number: int, timeout: int) -> bool:
        try:
            with FileLock(entry.folder / f"{number}.lock", timeout=timeout):
                left = entry.unsound(slots)  # another job may have made them meanwhile
                advance(len(slots) - len(left))
                batches = _batches(left, batch_rows)
                _fill_each(batches, lambda some: entry.write(some, fill(entry.keys[some])), advance, unreadable)
        except Timeout:
            return False
        return True

    with progress(title, sum(len(slots) for _, slots, _ in chunks), "images") as advance:
        for timeout in (0, -1):  # first take the chunks that nobody holds, then wait for the rest
            chunks = [chunk for chunk in chunks if not try_chunk(*chunk, timeout)]
    if unreadable:
        raise UnreadableImages(unreadable)
