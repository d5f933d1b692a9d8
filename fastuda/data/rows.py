"""Split the text of a list, CSV or TSV file into rows of line number, path and label."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from fastuda.data.index import EXTENSIONS, MAX_IMAGES, check_image_count
from fastuda.errors import FastudaError

MAX_BYTES = 200 * MAX_IMAGES
HEADER_WITHIN_LINES = 30
DELIMITERS = ",;\t|"

# Headings are compared in lower case, letters only. An earlier group wins over a later one.
PATH_HEADINGS = (
    {"path", "filepath", "imagepath", "imgpath"},
    {"file", "filename", "imagefile", "imagename", "fname"},
    {"image", "img"},
)
LABEL_HEADINGS = (
    {"label", "labels", "class", "category", "classname", "labelname"},
    {"classid", "labelid", "classindex", "categoryid", "target"},
)

_ROW = re.compile(rf"""["']?(.*\.(?:{"|".join(EXTENSIONS)}))["']?(?:[\s,;|]+(.*))?""", re.IGNORECASE)
_PADDING = " \t\n\xa0\ufeff\x1a"

Row = tuple[int, str, str]


def read_rows(file: Path) -> Iterator[Row]:
    if file.stat().st_size > MAX_BYTES:
        raise FastudaError(f"{file} is over {MAX_BYTES // 10**9} GB, which is the limit for a list.")
    content = file.read_bytes()
    check_image_count(str(file), content.count(b"\n") - 1)
    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise FastudaError(f"{file} is not a text file. Give a folder, an image, or a list saved as UTF-8 text.")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")

    for start, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        if _ROW.fullmatch(line.strip(_PADDING)):
            break
        splits = [(next(csv.reader([line[:10_000]], delimiter=mark), []), mark) for mark in DELIMITERS]
        cells, delimiter = max(splits, key=lambda split: len(split[0]))
        headings = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        if any(group.intersection(headings) for group in PATH_HEADINGS):
            return _table_rows(file, lines, start, delimiter, headings)
    return _plain_rows(file, lines)


def _column(where: str, headings: list[str], groups: tuple[set[str], ...]) -> int | None:
    for group in groups:
        found = [place for place, heading in enumerate(headings) if heading in group]
        if len(found) > 1:
            names = " and ".join(repr(headings[place]) for place in found)
            raise FastudaError(f"{where}: the columns {names} could mean the same. Remove or rename one.")
        if found:
            return found[0]
    return None


def _table_rows(file: Path, lines: list[str], header: int, delimiter: str, headings: list[str]) -> Iterator[Row]:
    path_column = _column(f"{file}, line {header + 1}", headings, PATH_HEADINGS) or 0
    label_column = _column(f"{file}, line {header + 1}", headings, LABEL_HEADINGS)
    # One column has no delimiter, so a comma in it is part of the path.
    body = (line + "\n" for line in lines[header + 1 :])
    reader = csv.reader(body, delimiter=delimiter if len(headings) > 1 else "\0", skipinitialspace=True)
    last = header + 1
    try:
        for raw in reader:
            number, last = last + 1, header + 1 + reader.line_num
            # A note may span lines. Anything else that does is a stray quote, which would swallow rows.
            if last > number and any(
                "\n" in cell and (place in (path_column, label_column) or any(map(_ROW.fullmatch, cell.split("\n"))))
                for place, cell in enumerate(raw)
            ):
                raise FastudaError(f"{file}, line {number}: a quote opens here and does not close on this line.")
            cells = [cell.strip(_PADDING) for cell in raw] + [""] * (len(headings) - len(raw))
            if not any(cells) or (cells[0].startswith("#") and not any(map(_ROW.fullmatch, cells))):
                continue
            if any(cells[len(headings) :]):
                raise FastudaError(f"{file}, line {number}: more cells than headings. Quote cells with {delimiter!r}.")
            if not cells[path_column]:
                raise FastudaError(f"{file}, line {number}: the path is empty.")
            yield number, cells[path_column], "" if label_column is None else cells[label_column]
    except csv.Error as error:
        raise FastudaError(f"{file}, line {header + 1 + reader.line_num}: {error}.") from error


def _plain_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    """Rows of `path` or `path label`. The image extension ends the path, so both may hold spaces."""
    started = False
    for number, raw in enumerate(lines, 1):
        line = raw.strip(_PADDING + ",;")
        if not line or line.startswith("# "):
            continue
        match = _ROW.fullmatch(line) if len(line) < 10_000 else None
        if match:
            started = True
            yield number, match[1], (match[2] or "").strip('"')
        elif not line.startswith("#") and (started or number > HEADER_WITHIN_LINES):
            raise FastudaError(
                f"{file}, line {number}: expected `path` or `path label` with an image extension, got {line[:80]!r}."
            )
