"""Index a list file: find its images, and name its classes."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastuda.data.classes import match_key
from fastuda.data.index import Index, clean_name, make_index
from fastuda.data.rows import read_rows
from fastuda.errors import FastudaError

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")


def read_list(file: Path, root: Path | None, replace_prefix: Sequence[str]) -> Index:
    swaps = [swap.partition("=") for swap in replace_prefix]
    if not all(old and equals for old, equals, _ in swaps):
        raise FastudaError("--replace-prefix takes OLD=NEW.")
    bases = [os.path.join(base, "") for base in (root, file.parent) if base]

    paths: list[str] = []
    labels: list[str] = []
    lines: list[int] = []
    for line, written, label in read_rows(file):
        for old, _, new in swaps:
            if written.startswith(old):
                written = os.path.abspath(os.path.expanduser(new)) + "/" + written[len(old) :].lstrip("/\\")
                break
        path = written if written[0] == "/" else bases[0] + written
        found = path if os.path.isfile(path) else _find_respelled(written, bases)
        if found is None:
            raise FastudaError(
                f"{file}, line {line}: no such image: {path}. If the images are elsewhere, "
                "give --root for relative paths or --replace-prefix OLD=NEW."
            )
        paths.append(found)
        labels.append(label)
        lines.append(line)

    numbers = _as_numbers(set(labels) - {""})
    if numbers is None:
        _refuse_near_twins(file, paths, labels, lines)
        index = make_index(str(file), paths, labels)
    else:
        index = _index_numbered(file, paths, [numbers.get(label) for label in labels], lines)
    _refuse_contradictions(file, index, lines)
    return index


def _find_respelled(written: str, bases: list[str]) -> str | None:
    """Lists from Windows use backslashes, and macOS stores accents decomposed."""
    slashed = os.path.expanduser(written.replace("\\", "/"))
    spellings = (slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    return next(filter(os.path.isfile, (os.path.join(base, path) for base in bases for path in spellings)), None)


def _as_numbers(labels: set[str]) -> dict[str, int] | None:
    """Each label's number, if all are whole numbers. -1 marks a missing label, except in a -1/+1 task."""
    matches = {label: _WHOLE_NUMBER.fullmatch(label) for label in labels}
    numbers = {label: int(match[1]) for label, match in matches.items() if match}
    if len(numbers) < len(labels):
        return None
    signs = set(numbers.values()) == {-1, 1}
    return {label: number for label, number in numbers.items() if number != -1 or signs}


def _index_numbered(file: Path, paths: list[str], numbers: list[int | None], lines: list[int]) -> Index:
    """Name each number after its images' folder, where folders and numbers pair off one to one."""
    first_line: dict[tuple[str, int], int] = {}
    for path, number, line in zip(paths, numbers, lines, strict=True):
        if number is not None:
            first_line.setdefault((path.rpartition("/")[0], number), line)
    pairs = {(clean_name(os.path.basename(folder)), number) for folder, number in first_line}
    if _one_to_one(pairs):
        name_of = {number: name for name, number in pairs}
    else:
        _refuse_two_numberings(file, first_line)
        name_of = {number: str(number) for _, number in pairs}
    index = make_index(str(file), paths, ["" if number is None else name_of[number] for number in numbers])
    return replace(index, numbers={name: number for number, name in name_of.items()})


def _one_to_one(pairs: set[tuple[str, int]]) -> bool:
    return len(pairs) == len({name for name, _ in pairs}) == len({number for _, number in pairs})


def _refuse_two_numberings(file: Path, first_line: dict[tuple[str, int], int]) -> None:
    """Catch a file joined from lists that each number the same class folders in their own way."""
    trees: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
    for (folder, number), line in first_line.items():
        parent, name = os.path.split(folder)
        trees[parent][name, number] = line
    if not all(len(tree) > 1 and _one_to_one(set(tree)) for tree in trees.values()):
        return
    seen: dict[str, tuple[int, int]] = {}
    for tree in trees.values():
        for (name, number), line in tree.items():
            earlier, earlier_line = seen.setdefault(name, (number, line))
            if earlier != number:
                raise FastudaError(
                    f"{file}, line {line}: class folder {name!r} is number {number} here and {earlier} on line "
                    f"{earlier_line}. The file mixes two numberings; use one, or class names."
                )


def _refuse_near_twins(file: Path, paths: list[str], labels: list[str], lines: list[int]) -> None:
    """`Cat` beside `cat` is a slip, unless each has a folder of that very name."""
    first_row = dict(zip(reversed(labels), range(len(labels) - 1, -1, -1), strict=True))
    seen: dict[str, int] = {}
    for row in sorted(first_row.values()):
        other = seen.setdefault(match_key(labels[row]), row)
        in_own_folders = all(Path(paths[each]).parent.name == labels[each] for each in (row, other))
        if clean_name(labels[row]) != clean_name(labels[other]) and not in_own_folders:
            raise FastudaError(
                f"{file}, line {lines[row]}: is {labels[row]!r} the class {labels[other]!r} of line {lines[other]}? "
                "Spell one class one way."
            )


def _refuse_contradictions(file: Path, index: Index, lines: list[int]) -> None:
    if len(set(index.paths)) == len(index):
        return
    seen: dict[str, int] = {}
    for row, path in enumerate(index.paths):
        other = seen.setdefault(path, row)
        if index.labels[other] != index.labels[row]:
            raise FastudaError(f"{file}, line {lines[row]}: {path} has another label on line {lines[other]}.")
