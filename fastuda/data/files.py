"""What a data set's files hold, found once for each file: a hash of its bytes, and the span of its values."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastuda.data.cache import Keys, cached_rows, fingerprint, uncached_rows
from fastuda.data.images import UNREADABLE, read_each, value_span
from fastuda.data.index import Index, Integers
from fastuda.data.ranges import Range, domain_span
from fastuda.data.samples import Sample, any_sample, file_stamp, open_bytes

SAMPLE = 256
FILES_AT_ONCE = 1024
FACTS = np.dtype([("digest", np.uint64), ("span", np.float32, 2)])


@dataclass(frozen=True)
class Files:
    """A data set in the order of its files' hashes.

    That order owes nothing to names, folders or list order, so target labels cannot reach training through it, and a
    run can follow its data to another place. `order[row]` is the row's position in the index.
    """

    origin: str
    paths: list[str]
    order: Integers
    digests: Keys
    spans: NDArray[np.float32]  # NaN for an image of 8 bits

    @property
    def content(self) -> str:
        return fingerprint(self.digests)


def _span(path: str) -> tuple[float, float]:
    with suppress(*UNREADABLE):  # decoding names it, along with the files whose fault lies past the header
        return value_span(path)
    return np.nan, np.nan


def sample_span(paths: Sequence[str]) -> tuple[Range | None, int]:
    """The span of a sample of the deep images, and the sample's size."""
    order, spans = np.random.default_rng(0).permutation(len(paths)), np.empty((0, 2))
    for start in range(0, len(order), SAMPLE):
        found = np.array(read_each(_span, [paths[row] for row in order[start : start + SAMPLE].tolist()]))
        spans = np.concatenate([spans, found[~np.isnan(found[:, 0])]])
        if len(spans) >= SAMPLE:
            break
    return domain_span(spans), len(spans)


def _facts(path: str) -> tuple[int, tuple[float, float]]:
    path = path.fetched() if isinstance(path, Sample) else path
    with open_bytes(path) as file:
        digest = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
    return digest, _span(path)


def _stamp(path: str) -> int:
    stamp = path.container.stamp if isinstance(path, Sample) else file_stamp(path)
    return int.from_bytes(hashlib.blake2b(repr((path, stamp)).encode(), digest_size=8).digest())


def read_files(index: Index) -> Files:
    """A file is read again only when its size or a time stamp has changed. Images in memory are always read."""

    def read(rows: Integers) -> NDArray[np.void]:
        return np.array(read_each(_facts, [index.paths[row] for row in rows.tolist()]), FACTS)

    if any(isinstance(path, Sample) and path.container.stamp is None for path in index.paths):
        facts = uncached_rows("Reading images", np.empty(len(index), FACTS), read, FILES_AT_ONCE)
    else:
        facts = cached_rows(
            "Reading files",
            recipe="facts",
            keys=np.fromiter(map(_stamp, index.paths), np.uint64, len(index)),
            shape=(),
            dtype=FACTS,
            fill=read,
            batch_rows=FILES_AT_ONCE,
            turns=np.arange(len(index)) if any_sample(index.paths) else None,
        ).gather()
    order = np.lexsort((index.labels, facts["digest"]))
    paths = [index.paths[position] for position in order.tolist()]
    return Files(index.origin, paths, order, facts["digest"][order], facts["span"][order])


def under_two_classes(keys: Keys, labels: Integers) -> list[tuple[int, int]]:
    """Pairs of positions with one key and different labels."""
    order = np.lexsort((labels, keys))
    first, second = order[:-1], order[1:]
    clash = (keys[first] == keys[second]) & (labels[first] != labels[second]) & (labels[first] >= 0)
    return list(zip(first[clash].tolist(), second[clash].tolist(), strict=True))
