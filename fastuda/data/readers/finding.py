"""From a path as a list writes it to the file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fastuda.data.index import SUFFIXES
from fastuda.data.readers.columns import Listing, Origin
from fastuda.data.samples import Sample
from fastuda.runtime.errors import FastudaError


class Finder:
    """Relative paths start from `root`, or else from `home`. `packed` finds what is inside a shard, by its name."""

    def __init__(
        self,
        home: Path,
        root: Path | None = None,
        replace_prefix: Sequence[str] = (),
        packed: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        self.packed = packed
        self.swaps = [swap.partition("=") for swap in replace_prefix]
        if not all(old and equals for old, equals, _ in self.swaps):
            raise FastudaError("--replace-prefix takes OLD=NEW.")
        self.bases = [os.path.join(base, "") for base in (root, home) if base]
        self.by_stem = cache(_images_by_stem)

    def all(self, origin: Origin, listing: Listing) -> list[str]:
        rows = zip(listing.paths, listing.lines, strict=True)
        return [path if isinstance(path, Sample) else self._find(path, origin, line) for path, line in rows]

    def _find(self, written: str, origin: Origin, line: int) -> str:
        for old, _, new in self.swaps:
            if written.startswith(old):
                written = os.path.abspath(os.path.expanduser(new)) + "/" + written[len(old) :].lstrip("/\\")
                break
        path = written if written[0] == "/" else self.bases[0] + written
        if os.path.isfile(path):
            return path
        for candidate in (os.path.join(base, each) for base in self.bases for each in _spellings(written)):
            if os.path.isfile(candidate):
                return candidate
            folder, stem = os.path.split(candidate)
            if not self.by_stem(folder) and (sample := self.packed(candidate)):
                return sample
            match self.by_stem(folder).get(stem):
                case [only]:
                    return os.path.join(folder, only)
                case [first, second, *_]:
                    raise FastudaError(f"{origin.at(line)}: is {written!r} {first} or {second}? Write which.")
        raise FastudaError(
            f"{origin.at(line)}: no such image: {path}. If the images are elsewhere, "
            "give --root for relative paths or --replace-prefix OLD=NEW."
        )


def _spellings(written: str) -> list[str]:
    """Windows writes backslashes, macOS stores accents decomposed, and old disks have names in Windows-1252."""
    slashed = os.path.expanduser(written.replace("\\", "/"))
    old = os.fsdecode(slashed.encode("cp1252", "replace"))
    return [slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed), old]


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    images = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in sorted(os.listdir(folder)):
            if name.lower().endswith(SUFFIXES):
                images[name.rpartition(".")[0]].append(name)
    return images
