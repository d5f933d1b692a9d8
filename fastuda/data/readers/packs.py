"""Files that hold many images, which are shards and Parquet files: finding them, and an image inside one."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from fastuda.data.index import SUFFIXES, Index
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.folders import SPLIT, walk
from fastuda.data.readers.parquet import read_parquet
from fastuda.data.readers.shards import COMPRESSED, read_shards
from fastuda.runtime.errors import FastudaError, some
from fastuda.runtime.libraries import require

Reader = Callable[[str, Sequence[Path], Finder, bool], Index]
READERS: dict[tuple[str, ...], Reader] = {(".tar", *COMPRESSED): read_shards, (".parquet", ".parq"): read_parquet}
# A folder is judged by this many of its files, which spares a second walk through millions of images.
FIRST_FILES = 200
MAX_MATCHES = 1_000_000


def _reader(file: str | Path) -> Reader | None:
    return next((reader for suffixes, reader in READERS.items() if str(file).lower().endswith(suffixes)), None)


def _is_image(file: str) -> bool:
    return file.lower().endswith(SUFFIXES)


def _in_folder(folder: Path) -> list[Path]:
    """Nothing for a folder of images, which may have an archive or a table lying about."""
    first = [file for _, file in islice(walk(folder), FIRST_FILES)]
    if sum(bool(_reader(file)) for file in first) <= sum(map(_is_image, first)):
        return []
    files = [file for _, file in walk(folder)]
    packs = [Path(file) for file in files if _reader(file)]
    if image := next(filter(_is_image, files), None):
        raise FastudaError(
            f"{folder} holds both {packs[0]} and images such as {image}. "
            f"Move one kind away, or give a pattern: {packs[0].with_name('*' + packs[0].suffix)}"
        )
    return packs


def _matching(pattern: Path) -> list[Path]:
    base = next(parent for parent in pattern.parents if parent.is_dir())  # its own brackets mean nothing
    parts = [str(pattern.relative_to(base))]
    if "{" in parts[0]:
        require("braceexpand")
        from braceexpand import braceexpand

        try:
            parts = list(islice(braceexpand(parts[0]), MAX_MATCHES + 1))
        except ValueError:
            raise FastudaError(f"The braces in {pattern} do not pair up.") from None
        if len(parts) > MAX_MATCHES:
            raise FastudaError(f"{pattern} names more than {MAX_MATCHES:,} files, which is the limit.")
    files = []
    for part in parts:
        if not (found := sorted(glob.glob(part, root_dir=base, recursive=True))):
            raise FastudaError(f"No such file or folder: {base / part}")
        files += [base / each for each in found]
    if other := next((file for file in files if not _reader(file)), None):
        raise FastudaError(f"{pattern} matches {other}. A pattern may match only tar shards or Parquet files.")
    return list(dict.fromkeys(files))


def find_packs(path: Path) -> list[Path]:
    """Those that a file, a folder or a pattern stands for. Nothing for other data."""
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        return [path] if _reader(path) else []
    if not set(str(path)) & set("*?[{"):
        return []
    return _matching(path)


def read_packs(path: Path, packs: Sequence[Path], find: Finder, labels: bool) -> Index:
    reader = _reader(packs[0])
    assert reader
    if other := next((pack for pack in packs if _reader(pack) is not reader), None):
        raise FastudaError(f"{path} holds both {packs[0].name} and {other.name}. Give one kind, as in '*.tar'.")
    names = [str(pack.relative_to(path)) for pack in packs] if path.is_dir() else []
    splits = sorted({found[1] for name in names if (found := SPLIT.search(name))})
    if len(splits) < 2:
        return reader(str(path), packs, find, labels)
    doubt = f"{path} holds the splits {some(splits, len(splits))}. Give one, by its folder or a pattern for its files."
    return replace(reader(str(path), packs, find, False).without_labels(), doubt=doubt)


def sample_finder() -> Callable[[str], str | None]:
    """From the name of an image inside a pack, as a prediction or a run has it, back to the image."""

    @cache
    def inside(pack: Path) -> dict[str, str]:
        return {sample: sample for sample in read_packs(pack, [pack], Finder(pack.parent), False).paths}

    def find(name: str) -> str | None:
        pack = next((parent for parent in Path(name).parents if _reader(parent) and parent.is_file()), None)
        return inside(pack).get(str(Path(name))) if pack else None

    return find
