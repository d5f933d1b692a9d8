"""Split the text of a list, or of a CSV, TSV or JSON file, into paths and labels."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from charset_normalizer import from_bytes

from fastuda.data.index import EXTENSIONS, MAX_IMAGES, check_image_count
from fastuda.data.readers.columns import (
    ID_HEADINGS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Listing,
    Origin,
    Record,
    names_any,
    read_columns,
)
from fastuda.data.readers.records import OPENING, read_records
from fastuda.runtime.errors import FastudaError

MAX_BYTES = 200 * MAX_IMAGES
HEADER_WITHIN_LINES = 30
DELIMITERS = ",;\t|"

_ROW = re.compile(rf"""["']?(.*\.(?:{"|".join(EXTENSIONS)}))["']?(?:([\s,;|]+)(.*))?""", re.IGNORECASE)
_ID_ROW = re.compile(r"""["']?([^\s,;|"']+)["']?(?:([\s,;|]+)(.*))?""")
_OTHER_FILE = re.compile(r"[^\s,;|]+\.[a-z][a-z\d]{1,3}([\s,;|]|$)", re.IGNORECASE)
_LAST_FIELD = re.compile(r"[\s,]+([-+]?[\d.]+|train|val|valid|test)$")
_PADDING = " \t\n\xa0\ufeff\x1a"


def read_text(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise FastudaError(f"{file} is over {MAX_BYTES // 10**9} GB, which is the limit for a list.")
    content = file.read_bytes()
    check_image_count(str(file), content.count(b"\n") - 1)
    readings = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # Valid UTF-8 is never an accident, though the library may find another reading more natural.
    decoded = min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset, default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise FastudaError(f"{file} is not a text file. Give a folder, an image, or a list saved as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_rows(file: Path) -> Listing:
    text = read_text(file)
    if OPENING.match(text):
        return read_records(file, text)
    lines = text.split("\n")
    if header := _find_header(lines):
        start, _, headings = header
        origin = Origin(str(file))
        return read_columns(origin, origin.at(start + 1), headings, partial(_table_records, file, lines, *header))
    return _plain_rows(file, lines, _ROW if any(_ROW.fullmatch(_trimmed(line)) for line in lines) else _ID_ROW)


def _trimmed(line: str) -> str:
    return line[:10_000].strip(_PADDING + ",;")


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(_PADDING) for cell in cells]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Its place, delimiter and headings. A header names a known column, or has as many cells as the row below it."""
    above = None
    for start, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        headings, delimiter = max(((_cells(line, mark), mark) for mark in DELIMITERS), key=lambda each: len(each[0]))
        if _ROW.fullmatch(_trimmed(line)):
            return above if above and len(above[2]) == len(_cells(line, above[1])) > 2 else None
        if names_any(headings, PATH_HEADINGS) or (len(headings) > 1 and names_any(headings, ID_HEADINGS)):
            return start, delimiter, headings
        words = _cells(line.strip(), " ")
        if len(words) > 2 and names_any(words, PATH_HEADINGS + ID_HEADINGS) and names_any(words, LABEL_HEADINGS):
            return start, " ", words
        if names_any(headings, ID_HEADINGS):
            return start, delimiter, headings
        if any(headings) and not line.startswith("#"):
            above = start, delimiter, headings
    return None


def _table_records(file: Path, lines: list[str], header: int, delimiter: str, headings: list[str]) -> Iterator[Record]:
    # One column has no delimiter, so a comma in it is part of the path.
    body = (lines[number] + "\n" for number in range(header + 1, len(lines)))
    reader = csv.reader(body, delimiter=delimiter if len(headings) > 1 else "\0", skipinitialspace=True)
    last = header + 1
    try:
        for raw in reader:
            number, last = last + 1, header + 1 + reader.line_num
            # A note may span lines. One that holds rows comes from a stray quote, which would swallow them.
            if last > number and any(_ROW.fullmatch(part) for cell in raw if "\n" in cell for part in cell.split("\n")):
                raise FastudaError(f"{file}, line {number}: a quote opens here and does not close on this line.")
            cells = [cell.strip(_PADDING) for cell in raw] + [""] * (len(headings) - len(raw))
            comment = cells[0].startswith("#") and not any(map(_ROW.fullmatch, cells))
            if comment or not any(cells) or cells == headings:  # joined files repeat their header
                continue
            if any(cells[len(headings) :]):
                raise FastudaError(f"{file}, line {number}: more cells than headings. Quote cells with {delimiter!r}.")
            yield number, cells
    except csv.Error as error:
        raise FastudaError(f"{file}, line {header + 1 + reader.line_num}: {error}.") from error


def _plain_rows(file: Path, lines: list[str], row: re.Pattern[str]) -> Listing:
    """Rows of `path` or `path label`. An image extension ends the path, so both may hold spaces."""
    listing, crowded = Listing(), None
    for number, raw in enumerate(lines, 1):
        line = _trimmed(raw)
        if not line or line.startswith("# "):
            continue
        if match := row.fullmatch(line):
            path, gap, label = match.groups("")
            marks = [mark for mark in DELIMITERS if mark in label and (mark in gap or mark == "\t")]
            if marks and not crowded and len(_cells(label, marks[0])) > 1:
                crowded = number, label
            listing.add(number, path, label.strip('"'))
        elif not line.startswith("#") and (listing.lines or number > HEADER_WITHIN_LINES or _OTHER_FILE.match(line)):
            raise FastudaError(
                f"{file}, line {number}: expected `path` or `path label` with an image extension, got {line[:80]!r}."
            )
    if crowded := crowded or _first_with_spaced_columns(listing):
        listing.doubt = (
            f"{file}, line {crowded[0]}: is {crowded[1][:80]!r} one label, or several columns? "
            "Separate the columns by commas, and name them in a first line, such as path,label,fold."
        )
    return listing


def _first_with_spaced_columns(listing: Listing) -> tuple[int, str] | None:
    """`cat 3` beside `cat 4` and `dog 3` is a label and a fold, but `stage 1` beside `stage 2` is not."""
    endings: dict[str, set[str]] = defaultdict(set)
    for label in set(listing.labels) - {""}:
        if not (found := _LAST_FIELD.search(label)) or re.fullmatch(r"\d+,0+", label):
            return None
        endings[label[: found.start()]].add(found[1])
    repeated = len(endings) > 1 and any(len(each) > 1 for each in endings.values())
    if not repeated and not any(_LAST_FIELD.search(" " + stem) for stem in endings):
        return None
    rows = zip(listing.lines, listing.paths, listing.labels, strict=True)
    return next(((line, label) for line, path, label in rows if label and Path(path).parent.name != label), None)
