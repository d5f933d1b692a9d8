"""Which of a table's columns hold the images and the labels. Every kind of table comes here."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from fastuda.data.index import SUFFIXES
from fastuda.runtime.errors import FastudaError, some

# Headings are compared in lower case, letters only. An earlier group wins over a later one.
PATH_HEADINGS = (
    {"path", "filepath", "imagepath", "imgpath"},
    {"file", "filename", "imagefile", "imagename", "fname"},
    {"image", "img"},
)
# These name the images only if no other column does.
ID_HEADINGS = ({"imageid", "imgid", "imgname", "imageindex", "photoid", "fileid"}, {"id", "idcode"}, {"name"})
LABEL_HEADINGS = (
    {"label", "labels", "class", "category", "classname", "labelname", "categoryname"},
    {"classid", "labelid", "classindex", "categoryid", "target"},
)
NEVER_LABELS = re.compile(
    "|unnamed|index|idx|row|id|k?fold|split|subset|set|usage|is(valid|val|test|train)|width|height|size|[xywh]"
    "|[xy](min|max)|b?box(es)?|date|time|timestamp|notes?|comments?|weight|score|confidence|url|license|hash|md|sha"
)
# How R, pandas, databases and spreadsheets write a missing value.
MISSING = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?", "#VALUE!", "#REF!"}
TICK = re.compile(r"([01])(?:[.,]0*)?(?:e[+-]?0+)?|(true)|false|", re.IGNORECASE)

# A line number and its cells.
Record = tuple[int, Sequence[str]]


class Origin(NamedTuple):
    """A table's name in messages, and the word for one of its records."""

    name: str
    unit: str = "line"

    def __str__(self) -> str:
        return self.name

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


@dataclass
class Listing:
    """A file's rows, as they are written. `doubt` says why its labels cannot be read."""

    lines: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    label_column: str = ""
    guessed_column: str = ""
    doubt: str = ""

    def add(self, line: int, path: str, label: str) -> None:
        self.lines.append(line)
        self.paths.append(path)
        self.labels.append(label)


@lru_cache
def _ticked(cell: str) -> bool | None:
    """None for a cell that is neither 0 nor 1."""
    found = TICK.fullmatch("" if cell in MISSING else cell)
    return found and (found[1] == "1" or bool(found[2]))


def heading_key(heading: str) -> str:
    return "".join(filter(str.isalpha, heading.lower()))


def names_any(headings: Iterable[str], groups: Iterable[set[str]]) -> bool:
    return any(group.intersection(map(heading_key, headings)) for group in groups)


def named_column(where: str, headings: Sequence[str], groups: Iterable[set[str]]) -> int | None:
    for group in groups:
        found = [place for place, heading in enumerate(headings) if heading_key(heading) in group]
        if len(found) > 1:
            names = " and ".join(repr(headings[place]) for place in found)
            raise FastudaError(f"{where}: the columns {names} could mean the same. Remove or rename one.")
        if found:
            return found[0]
    return None


def _path_column(where: str, headings: Sequence[str], first: list[str]) -> int:
    if (named := named_column(where, headings, PATH_HEADINGS)) is not None:
        return named
    images = [place for place, cell in enumerate(first) if cell.lower().endswith(SUFFIXES)]
    if len(images) == 1:
        return images[0]
    if not images and (named := named_column(where, headings, ID_HEADINGS)) is not None:
        return named
    listed = some((repr(headings[place]) for place in images or range(len(headings))), len(images or headings), 6)
    raise FastudaError(f"{where}: which of the columns {listed} names the images? Call it `path`.")


def read_columns(origin: Origin, where: str, headings: list[str], records: Callable[[], Iterable[Record]]) -> Listing:
    """`where` is the place of the headings, and `records` starts from the top each time it is called."""
    listing = Listing()
    first = [cell for _, cells in islice(records(), 1) for cell in cells]
    if not first:
        return listing
    path = _path_column(where, headings, first)
    labels = [] if (named := named_column(where, headings, LABEL_HEADINGS)) is None else [named]
    ticked = False
    if not labels:
        others = [place for place in range(len(headings)) if place != path]
        labels = _tick_columns(headings, others, records)
        ticked = len(labels) > 1
        labels = labels if ticked else _possible_labels(headings, others)
        listing.guessed_column = some((repr(headings[place]) for place in labels), len(labels), 6)
        if len(labels) > 1 and not ticked:
            listing.doubt = f"{where}: which of the columns {listing.guessed_column} is the label? Call it `label`."
    listing.label_column = headings[labels[0]] if len(labels) == 1 else ""
    for line, cells in records():
        if not cells[path]:
            raise FastudaError(f"{origin.at(line)}: the path is empty.")
        if origin.unit == "line" and any("\n" in cells[place] for place in (path, *labels[:1])):
            raise FastudaError(f"{origin.at(line)}: a quote opens here and does not close on this line.")
        names = [headings[each] for each in labels if _ticked(cells[each])] if ticked else []
        if len(names) > 1 and not listing.doubt:
            listing.doubt = (
                f"{origin.at(line)}: the columns {names[0]!r} and {names[1]!r} are both set. Give one label."
            )
        listing.add(line, cells[path], "".join(names) if ticked else cells[labels[0]] if labels else "")
    return listing


def _possible_labels(headings: Sequence[str], places: Iterable[int]) -> list[int]:
    def never(heading: str) -> bool:
        numbered = heading.strip().isdecimal()  # a class may be called 0, though it has no letters
        return not numbered and bool(NEVER_LABELS.fullmatch(heading_key(heading)))

    return [place for place in places if not never(headings[place])]


def _tick_columns(headings: Sequence[str], places: list[int], records: Callable[[], Iterable[Record]]) -> list[int]:
    """The columns of a table that has one for each class, with a 1 in the right one."""
    for _, cells in records():
        places = [place for place in places if _ticked(cells[place]) is not None]
        if len(places) < 2:
            return []
    # A class may be called `date` or `x`. Such a column is one only if no row then has two classes.
    exclusive = all(sum(bool(_ticked(cells[place])) for place in places) <= 1 for _, cells in records())
    return [place for place in places if headings[place]] if exclusive else _possible_labels(headings, places)
