"""A data set's resized images, from the cache or straight from the files."""

import errno
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastuda.console import warn
from fastuda.data.cache import cached_array, fingerprint
from fastuda.data.images import Decoder, Pixels, read_each
from fastuda.data.index import Index, Integers


def _digest(path: str) -> int:
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


def _stamp(path: str) -> tuple[int, int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return (-1, -1, -1)  # reading it names the cause
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def content_digests(index: Index) -> NDArray[np.uint64]:
    """A hash of each file's bytes. Files are read again only when a size or a time stamp has changed."""
    stamps = np.fromiter(map(_stamp, index.paths), np.dtype((np.int64, 3)), len(index))
    return cached_array(
        "Reading files",
        owner=index.origin,
        recipe="digests",
        content=fingerprint(index.paths, stamps),
        shape=(len(index),),
        dtype=np.uint64,
        fill=lambda start, stop: np.array(read_each(_digest, index.paths[start:stop]), np.uint64),
        batch_rows=1024,
    )


@dataclass(frozen=True)
class Domain:
    """A data set in the order of its files' hashes.

    That order owes nothing to names, folders or list order, so target labels cannot reach training through it, and
    caches survive a move. `order[row]` is the row's position in the index.
    """

    origin: str
    paths: list[str]
    order: Integers
    content: str
    pixels: Pixels | None = None


def open_domain(index: Index, side: int, decoder: Decoder, cache: bool) -> Domain:
    """Decode every image once, so that unreadable ones are named now, and keep the pixels if there is room."""
    digests = content_digests(index)
    order = np.lexsort((index.labels, digests))
    paths = [index.paths[position] for position in order.tolist()]
    content = fingerprint(digests[order])
    shared: dict[str, Any] = {"owner": index.origin, "content": content, "dtype": np.uint8}
    if cache:
        try:
            pixels = cached_array(
                "Decoding images",
                recipe=f"pixels by {decoder.name}",
                shape=(len(paths), side, side, 3),
                fill=lambda start, stop: decoder(paths[start:stop], side),
                **shared,
            )
            return Domain(index.origin, paths, order, content, pixels)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            warn(f"{error.strerror}. The images of {index.origin} will be streamed from their files.")
    cached_array(
        "Checking images",
        recipe="readable",
        shape=(len(paths),),
        fill=lambda start, stop: decoder(paths[start:stop], side)[:, 0, 0, 0],
        **shared,
    )
    return Domain(index.origin, paths, order, content)


class ImageStore:
    """Several domains under one row numbering."""

    def __init__(self, domains: Sequence[Domain], side: int, decoder: Decoder) -> None:
        self.domains, self.side, self.decoder = domains, side, decoder
        self.starts = np.cumsum([0, *(len(domain.paths) for domain in domains)])
        self.cached = all(domain.pixels is not None for domain in domains)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def rows(self, domain: int) -> Integers:
        return np.arange(self.starts[domain], self.starts[domain + 1])

    def locate(self, rows: Integers) -> list[tuple[int, int]]:
        """Each row's domain, and its row within that domain."""
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        return list(zip(owners.tolist(), (rows - self.starts[owners]).tolist(), strict=True))

    def paths(self, rows: Integers) -> list[str]:
        return [self.domains[domain].paths[row] for domain, row in self.locate(rows)]

    def take(self, rows: Integers) -> list[Pixels]:
        """The images of `rows`: views of the cache, or freshly decoded."""
        places = [(self.domains[domain], row) for domain, row in self.locate(rows)]
        streamed = [domain.paths[row] for domain, row in places if domain.pixels is None]
        decoded = iter(self.decoder(streamed, self.side) if streamed else ())
        return [next(decoded) if domain.pixels is None else domain.pixels[row] for domain, row in places]
