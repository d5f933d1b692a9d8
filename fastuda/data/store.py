"""A data set's resized images, from the cache or straight from the files."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from fastuda.data.cache import Keys, Rows, cached_rows, fingerprint
from fastuda.data.files import Files
from fastuda.data.images import Decoder, Pixels
from fastuda.data.index import Integers
from fastuda.data.ranges import Range
from fastuda.data.samples import any_sample
from fastuda.models.preprocessing import Size, sides
from fastuda.runtime.console import warn


@dataclass(frozen=True)
class Domain:
    """Images in the order of their files' hashes. `keys` name their pixels in the cache."""

    paths: list[str]
    keys: Keys
    range: Range | None = None
    pixels: Rows | None = None


def open_domain(files: Files, value_range: Range | None, size: Size, decoder: Decoder, cache: bool) -> Domain:
    """Decode every image once, so that unreadable ones are named now, and keep the pixels if there is room."""
    deep = ~np.isnan(files.spans[:, 0])
    keys = np.where(deep, files.digests ^ np.uint64(int(fingerprint(value_range)[:16], 16)), files.digests)
    turns = files.order if any_sample(files.paths) else None

    def decode(rows: Integers) -> Pixels:
        return decoder([files.paths[row] for row in rows.tolist()], size, value_range)

    if cache:
        try:
            pixels = cached_rows(
                "Decoding images",
                recipe=f"pixels by {decoder.name}",
                keys=keys,
                shape=(*sides(size), 3),
                dtype=np.uint8,
                fill=decode,
                or_in_memory=False,
                turns=turns,
            )
            return Domain(files.paths, keys, value_range, pixels)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            warn(f"{error.strerror}. The images of {files.origin} will be streamed from their files.")
    cached_rows(
        "Checking images",
        recipe="readable",
        keys=keys,
        shape=(),
        dtype=np.uint8,
        fill=lambda rows: decode(rows)[:, 0, 0, 0],
        turns=turns,
    )
    return Domain(files.paths, keys, value_range)


class ImageStore:
    """Several domains under one row numbering."""

    def __init__(self, domains: Sequence[Domain], size: Size, decoder: Decoder) -> None:
        self.domains, self.size, self.decoder = domains, sides(size), decoder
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
        images: list[Pixels] = []
        for number, places in groupby(self.locate(rows), key=lambda place: place[0]):
            domain = self.domains[number]
            if domain.pixels is None:
                images += list(self.decoder([domain.paths[row] for _, row in places], self.size, domain.range))
            else:
                images += [domain.pixels[row] for _, row in places]
        return images
