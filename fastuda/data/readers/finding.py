"""From a path as a list writes it to the file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fastuda.data.index import SUFFIXES
from fastuda.runtime.errors import FastudaError


class Finder:
    def __init__(self, file: Path, root: Path | None, replace_prefix: Sequence[str]) -> None:
        self.file = file
        self.swaps = [swap.partition("=") for swap in replace_prefix]
        if not all(old and equals for old, equals, _ in self.swaps):
            raise FastudaError("--replace-prefix takes OLD=NEW.")
        self.bases = [os.path.join(base, "") for base in (root, file.parent) if base]
        self.by_stem = cache(_images_by_stem)

    def __call__(self, written: str, line: int) -> str:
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
            match self.by_stem(folder).get(stem):
                case [only]:
                    return os.path.join(folder, only)
                case [first, second, *_]:
                    raise FastudaError(f"{self.file}, line {line}: is {written!r} {first} or {second}? Write which.")
        raise FastudaError(
            f"{self.file}, line {line}: no such image: {path}. If the images are elsewhere, "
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
