"""Class names, as the user types them or keeps them in a file."""

import csv
import json
import os
import re
from collections.abc import Iterable

from fastuda.data.index import clean_name
from fastuda.data.readers.columns import LABEL_HEADINGS, names_any
from fastuda.data.readers.rows import read_text
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import PathLike, user_path


def read_names(given: PathLike | Iterable[object]) -> tuple[str, ...]:
    """From a sequence, from `A,B`, or from a file with one name a line, all on one line, or a JSON list."""
    if not isinstance(given, str | os.PathLike):
        return tuple(clean_name(str(name)) for name in given)
    text = os.fspath(given)
    if os.path.isfile(os.path.expanduser(text)):
        text = read_text(user_path(given)).strip("\ufeff \t\n\x1a")
    elif re.fullmatch(r"[^,]*\.(txt|csv|json|names)", text) or isinstance(given, os.PathLike):
        raise FastudaError(f"No such file: {text}")
    if text.startswith(("[", "{")):
        if not isinstance(listed := json.loads(text), list):
            raise ValueError("give a JSON list of the names")
        return read_names(listed)
    lines = [line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")]
    if len(lines) == 1:
        lines = next(csv.reader(lines, delimiter="," if "," in lines[0] else ";", skipinitialspace=True))
    elif names_any(lines[:1], LABEL_HEADINGS):
        del lines[0]
    return tuple(filter(None, (clean_name(line.rstrip(",;").strip('"')) for line in lines)))
