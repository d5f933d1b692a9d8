"""Index a folder: class folders, or a flat or nested pile of images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fastuda.data.index import SUFFIXES, Index, check_image_count, make_index
from fastuda.runtime.console import warn
from fastuda.runtime.errors import some

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|holdout)(set)?(?![a-z])\d*", re.IGNORECASE
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def walk(
    folder: str | Path, parts: tuple[str, ...] = (), above: frozenset[str] = frozenset()
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each visible file with the subfolders that lead to it. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, (*parts, entry.name), above | {real})
        else:
            yield parts, entry.path


def read_folder(folder: Path) -> Index:
    paths: list[str] = []
    places: list[tuple[str, ...]] = []
    others: list[str] = []
    for parts, path in walk(folder):
        if path.lower().endswith(SUFFIXES):
            paths.append(path)
            places.append(parts)
            check_image_count(str(folder), len(paths))
        else:
            others.append(path)
    if others and paths:
        warn(f"Passed over {len(others)} file(s) with no image extension: {some(others, len(others))}.")
    return index_tree(folder, paths, places)


def index_tree(folder: Path, paths: list[str], places: list[tuple[str, ...]]) -> Index:
    """The first level of subfolders names the classes, below any lone wrapper such as `amazon/images`."""
    distinct = set(places)
    level = 0
    while (
        distinct
        and all(len(parts) > level + 1 for parts in distinct)
        and len({parts[level] for parts in distinct}) == 1
    ):
        level += 1
    names = {parts[level] for parts in distinct if len(parts) > level}
    if doubt := _doubt(Path(folder, *places[0][:level]), names) if places else "":
        return replace(make_index(str(folder), paths, [""] * len(paths)), doubt=doubt)
    index = make_index(str(folder), paths, [parts[level] if len(parts) > level else "" for parts in places])
    return replace(index, surely_labelled=len(distinct) > 1 and all(len(parts) == level + 1 for parts in distinct))


def _doubt(folder: Path, names: set[str]) -> str:
    """Why these subfolders cannot be the classes. One called `train` can be: VisDA has that class."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        if SPLIT.search(name):
            alike[SPLIT.sub("", name)].append(name)
    splits = max(alike.values(), key=len, default=[])
    if len(splits) > 1 and 2 * len(splits) >= len(names):
        first = next((name for name in splits if "train" in name.lower()), splits[0])
        return (
            f"{folder} holds the splits {some(splits, len(splits))}, which are not classes. Give one: {folder / first}"
        )
    numbers: dict[int, str] = {}
    for name in sorted(filter(str.isdecimal, names)):
        if (other := numbers.setdefault(int(name), name)) != name:
            return f"In {folder}, is the folder {name!r} the class {other!r}? Join them, or rename one."
    return ""
