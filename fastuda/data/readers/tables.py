"""A table of values, and not of text: what DataFrames, data sets and Parquet files have in common."""

import io
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastuda.data.encoding import ARRAYS, ENCODED, container_in_memory, is_image_record
from fastuda.data.images import FORMATS, UNREADABLE
from fastuda.data.index import Index, check_image_count, clean_name, make_index
from fastuda.data.readers.columns import (
    ID_HEADINGS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Listing,
    Origin,
    named_column,
    names_any,
    read_columns,
)
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.lists import index_listing
from fastuda.data.samples import Sample
from fastuda.runtime.errors import FastudaError, some

SEVERAL = "(several values)"


class Table(NamedTuple):
    """`first` is the first row, by heading. Only columns that are needed are asked for.

    `images` gives a column that holds images as samples. `class_names` has the names behind a column's numbers.
    """

    origin: Origin
    rows: int
    first: Mapping[str, Any]
    column: Callable[[str], Iterable[Any]]
    images: Callable[[str], Iterable[str]]
    class_names: Mapping[str, Sequence[str]] = {}


def samples_in_memory(origin: Origin, rows: int, image_at: Callable[[int], Any]) -> list[str]:
    container = container_in_memory(origin.name, image_at)
    return [Sample.of(container, row, row) for row in range(rows)]


def cell_text(value: Any) -> str:
    """A value as a CSV file would have it."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip()
    if isinstance(value, (*ARRAYS, np.generic)):
        return SEVERAL if math.prod(value.shape) > 1 else cell_text(value.tolist())
    if isinstance(value, list | tuple) and len(value) <= 1:
        return cell_text(value[0]) if value else ""
    if isinstance(value, ENCODED):
        return bytes(value).decode(errors="replace").strip()
    if isinstance(value, list | tuple | set | Mapping | Image.Image):
        return SEVERAL
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def holds_images(heading: str, first: Any) -> bool:
    named = names_any([heading], PATH_HEADINGS)
    if isinstance(first, ENCODED) and not named:  # it could be a hash
        with suppress(*UNREADABLE), Image.open(io.BytesIO(first), formats=FORMATS):
            return True
        return False
    if isinstance(first, ARRAYS):
        return first.ndim > 1 or named
    return isinstance(first, (Sample, Image.Image, *ENCODED)) or is_image_record(first)


def _image_column(origin: Origin, headings: list[str]) -> str:
    place = named_column(origin.name, headings, PATH_HEADINGS) if len(headings) > 1 else 0
    if place is None:
        listed = some(map(repr, headings), len(headings), 6)
        raise FastudaError(f"{origin}: which of the columns {listed} holds the images? Call it `image`.")
    return headings[place]


def read_table(table: Table, find: Finder, labels: bool) -> Index:
    """The columns are picked as in a CSV file, but one that holds images wins over one that names them."""
    origin, first = table.origin, table.first
    check_image_count(origin.name, table.rows)
    if not table.rows:
        return make_index(origin.name, [], [])
    held = [heading for heading, value in first.items() if holds_images(heading, value)]
    named = [heading for heading in first if names_any([heading], LABEL_HEADINGS) and heading not in held]
    others = [heading for heading, value in first.items() if heading not in held and cell_text(value) != SEVERAL]
    columns: dict[str, list[str]] = {}
    if held:
        columns["image"] = list(table.images(_image_column(origin, held)))
        guesses = [heading for heading in others if not names_any([heading], PATH_HEADINGS + ID_HEADINGS[:1])]
        wanted = (named or guesses) if labels else []
    else:
        wanted = [heading for heading in first if heading in others or heading in named]
    columns |= {heading: list(map(cell_text, table.column(heading))) for heading in wanted}
    if not columns:
        raise FastudaError(f"{origin} has no column of images or of paths.")

    listing = read_columns(origin, origin.name, list(columns), lambda: enumerate(zip(*columns.values(), strict=True)))
    listing.paths = find.all(origin, listing)
    if SEVERAL in listing.labels:
        row = listing.labels.index(SEVERAL)
        listing.doubt = f"{origin.at(row)}: the label is not one class. Give one an image."
    if labels and not listing.doubt and (names := table.class_names.get(listing.label_column)):
        return make_index(origin.name, listing.paths, _named_labels(origin, listing, names))
    return index_listing(origin, listing, labels)


def _named_labels(origin: Origin, listing: Listing, names: Sequence[str]) -> list[str]:
    known = {"": "", "-1": ""} | {str(number): name for number, name in enumerate(names)}
    seen: dict[str, str] = {}
    for label in sorted(set(listing.labels) - {"", "-1"}):
        if label not in known and label not in names:
            where = origin.at(listing.labels.index(label))
            raise FastudaError(f"{where}: the label {label} is none of its {len(names):,} classes.")
        if (other := seen.setdefault(name := clean_name(known.setdefault(label, label)), label)) != label:
            raise FastudaError(f"{origin}: the classes {other} and {label} are both called {name!r}. Rename one.")
    return [known[label] for label in listing.labels]
