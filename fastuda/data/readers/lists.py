"""Index a list file: find its images, and name its classes."""

import re
from dataclasses import replace
from pathlib import Path

from fastuda.data.classes import match_key
from fastuda.data.index import Index, clean_name, make_index
from fastuda.data.readers.columns import MISSING, Listing, Origin
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.numbers import WHOLE_NUMBER, index_numbered
from fastuda.data.readers.rows import read_rows
from fastuda.runtime.console import warn
from fastuda.runtime.errors import FastudaError

EXPONENT = re.compile(r"-?\d\.\d+[eE]\+0\d")  # as NumPy and spreadsheets write a whole number
# These can be classes, but not among numbers.
MISSING_NUMBERS = {"na", "nan", "none", "null", "nil", "unknown", "unlabelled", "unlabeled", "missing", "-", "--", "."}


def read_list(file: Path, find: Finder, labels: bool) -> Index:
    origin, listing = Origin(str(file)), read_rows(file)
    listing.paths = find.all(origin, listing)
    return index_listing(origin, listing, labels)


def index_listing(origin: Origin, listing: Listing, labels: bool) -> Index:
    if listing.doubt or not labels:
        return replace(make_index(origin.name, listing.paths, [""] * len(listing.paths)), doubt=listing.doubt)

    if floats := {label: f"{float(label):.15g}" for label in set(listing.labels) if EXPONENT.fullmatch(label)}:
        listing.labels = [floats.get(label, label) for label in listing.labels]
    _blank_missing(listing)
    if (index := index_numbered(origin, listing)) is None:
        _refuse_near_twins(origin, listing)
        index = make_index(origin.name, listing.paths, listing.labels)
        _warn_of_several_labels(index)
    _refuse_contradictions(origin, index, listing.lines)
    return replace(index, guessed_column=listing.guessed_column, surely_labelled=not listing.guessed_column)


def _in_own_folder(listing: Listing, row: int) -> bool:
    return Path(listing.paths[row]).parent.name == listing.labels[row]


def _blank_missing(listing: Listing) -> None:
    """A class that has a folder of that very name is never missing."""
    written = set(listing.labels) - {""}
    missing = written & MISSING
    doubtful = {label for label in written if label.lower() in MISSING_NUMBERS}
    if (rest := written - missing - doubtful) and all(map(WHOLE_NUMBER.fullmatch, rest)):
        missing |= doubtful
    if missing := {label for label in missing if not _in_own_folder(listing, listing.labels.index(label))}:
        listing.labels = ["" if label in missing else label for label in listing.labels]


def _refuse_near_twins(origin: Origin, listing: Listing) -> None:
    """`Cat` beside `cat` is a slip, unless each has a folder of that very name. `001` beside `1` always is."""
    labels, lines = listing.labels, listing.lines
    first_row = dict(zip(reversed(labels), range(len(labels) - 1, -1, -1), strict=True))
    seen: dict[str, int] = {}
    for row in sorted(first_row.values()):
        other = seen.setdefault(key := match_key(labels[row]), row)
        meant = _in_own_folder(listing, row) and _in_own_folder(listing, other) and not key.isdecimal()
        if clean_name(labels[row]) != clean_name(labels[other]) and not meant:
            raise FastudaError(
                f"{origin.at(lines[row])}: is {labels[row]!r} the class {labels[other]!r} of "
                f"{origin.unit} {lines[other]}? Spell one class one way."
            )


def _warn_of_several_labels(index: Index) -> None:
    classes = set(index.classes)
    for name in index.classes:
        if len(parts := re.split(r"\s*[|;,]\s*|\s+", name)) > 1 and classes.issuperset(parts):
            warn(f"In {index.origin}, {name!r} counts as a class of its own, since an image has one label.")
            return


def _refuse_contradictions(origin: Origin, index: Index, lines: list[int]) -> None:
    if len(set(index.paths)) == len(index):
        return
    seen: dict[str, int] = {}
    for row, path in enumerate(index.paths):
        other = seen.setdefault(path, row)
        if index.labels[other] != index.labels[row]:
            raise FastudaError(f"{origin.at(lines[row])}: {path} has another label on {origin.unit} {lines[other]}.")
