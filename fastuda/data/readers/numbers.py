"""Labels that are numbers, and the class folders that stand behind them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fastuda.data.index import Index, clean_name, make_index
from fastuda.data.readers.columns import Listing, Origin
from fastuda.data.samples import folder_of
from fastuda.runtime.errors import FastudaError

WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")
# Folders are classes if this share of the rows has its folder's usual number. The rest are corrections.
AGREEING = 0.8

# How many rows have each folder and number.
Tally = Mapping[tuple[str, int], int]


def index_numbered(origin: Origin, listing: Listing) -> Index | None:
    """None unless all labels are whole numbers. Each is named after its folder, where the two pair off one to one."""
    matches = {label: WHOLE_NUMBER.fullmatch(label) for label in set(listing.labels) - {""}}
    written = {label: match[1] for label, match in matches.items() if match}
    if len(written) < len(matches):
        return None
    signs = set(map(int, written.values())) == {-1, 1}  # in any other task, -1 marks a missing label
    numbers = {label: int(digits) for label, digits in written.items() if int(digits) != -1 or signs}

    rows = zip(listing.paths, listing.labels, strict=True)
    in_folders = Counter((folder_of(path), numbers[label]) for path, label in rows if label in numbers)
    by_name: Counter[tuple[str, int]] = Counter()
    for (folder, number), count in in_folders.items():
        by_name[clean_name(os.path.basename(folder)), number] += count
    name_of = {number: name for name, number in by_name}
    if not len(by_name) == len(name_of) == len(set(name_of.values()) - {""}):
        _refuse_two_numberings(origin, listing, numbers, in_folders)
        _refuse_two_spellings(origin, listing, {label: written[label].lstrip("+") for label in numbers})
        name_of = {number: str(number) for number in name_of}
    elif len(name_of) == 1:  # one folder vouches for nothing
        _refuse_two_spellings(origin, listing, {label: written[label].lstrip("+") for label in numbers})
    names = {label: name_of[number] for label, number in numbers.items()}
    index = make_index(origin.name, listing.paths, [names.get(label, "") for label in listing.labels])
    return replace(index, numbers={name: number for number, name in name_of.items()}, folders=_usual_numbers(by_name))


def _usual_numbers(tally: Tally) -> dict[str, int]:
    """Each folder's number, or nothing if the folders are not classes."""
    sizes: Counter[str] = Counter()
    for (folder, _), count in tally.items():
        sizes[folder] += count
    usual = {folder: number for (folder, number), count in tally.items() if 2 * count > sizes[folder]}
    agreeing = sum(tally[pair] for pair in usual.items())
    distinct = len(set(usual.values())) == len(usual) > 1
    return usual if distinct and agreeing >= AGREEING * sizes.total() else {}


def _refuse_two_spellings(origin: Origin, listing: Listing, digits: dict[str, str]) -> None:
    seen: dict[int, str] = {}
    for label in sorted(digits):
        if digits[other := seen.setdefault(int(digits[label]), label)] != digits[label]:
            first, second = sorted(map(listing.labels.index, (label, other)))
            raise FastudaError(
                f"{origin.at(listing.lines[second])}: is {listing.labels[second]!r} the class "
                f"{listing.labels[first]!r} of {origin.unit} {listing.lines[first]}? Write one label one way."
            )


def _refuse_two_numberings(origin: Origin, listing: Listing, numbers: dict[str, int], in_folders: Tally) -> None:
    """Catch a file joined from lists that each number the same class folders in their own way."""
    trees: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
    for (folder, number), count in in_folders.items():
        parent, name = os.path.split(folder)
        trees[parent][name, number] = count
    numberings = {parent: usual for parent, tree in trees.items() if (usual := _usual_numbers(tree))}
    if sum(sum(trees[parent].values()) for parent in numberings) < AGREEING * len(listing.paths):
        return

    def line_of(parent: str, name: str, number: int) -> int:
        rows = zip(listing.lines, listing.paths, listing.labels, strict=True)
        folder = os.path.join(parent, name)
        return next(at for at, path, label in rows if folder_of(path) == folder and numbers.get(label) == number)

    seen: dict[str, tuple[str, int]] = {}
    for parent, usual in numberings.items():
        for name, number in usual.items():
            other, earlier = seen.setdefault(name, (parent, number))
            if earlier != number:
                raise FastudaError(
                    f"{origin.at(line_of(parent, name, number))}: class folder {name!r} is number {number} here and "
                    f"{earlier} on {origin.unit} {line_of(other, name, earlier)}. The file mixes two numberings; "
                    "use one, or class names."
                )
