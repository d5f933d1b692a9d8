"""JSON: one object a line, a list of objects, or one object from paths to labels."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastuda.data.readers.columns import Listing, Origin, Record, read_columns
from fastuda.runtime.errors import FastudaError

OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_records(file: Path, text: str) -> Listing:
    """In a file that is one JSON value, records are counted in place of lines."""
    objects = list(_objects(file, text))
    headings = list(dict.fromkeys(key for _, each in objects for key in each))
    nested: dict[str, int] = {}

    def records() -> Iterator[Record]:
        for line, each in objects:
            yield line, [_cell(each.get(heading), line, nested) for heading in headings]

    origin = Origin(str(file))
    listing = read_columns(origin, origin.at(1), headings, records)
    for label in nested.keys() & listing.labels:
        listing.doubt = f"{file}, line {nested[label]}: the label {label[:60]} is not one class. Give one an image."
    return listing


def _objects(file: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder, position, line = json.JSONDecoder(), 0, 1
    while found := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise FastudaError(f"{file}, line {error.lineno}: this is not JSON ({error.msg}).") from None
        except RecursionError:
            raise FastudaError(f"{file}, line {line}: this JSON is nested too deeply.") from None
        if isinstance(value, dict) and value and all("." in key for key in value):
            value = [{"path": path, "label": label} for path, label in value.items()]
        for number, each in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(each, dict):
                raise FastudaError(f"{file}, line {line + number}: expected an object with `path` and `label`.")
            yield line + number, each
        line += text.count("\n", found.start(), position)


def _cell(value: Any, line: int, nested: dict[str, int]) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = next(iter(value), None)
    if value is None or isinstance(value, str):
        return (value or "").strip()
    text = json.dumps(value)
    if isinstance(value, list | dict):
        nested.setdefault(text, line)
    return text
