"""Predictions, and their CSV file."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastuda.runtime.errors import FastudaError, UnreadableImages
from fastuda.runtime.outputs import Output
from fastuda.runtime.text import spreadsheet_safe


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float


def rank(paths: Sequence[str], p: Tensor, classes: Sequence[str], top_k: int) -> Iterator[Prediction]:
    confidences, labels = p.topk(min(top_k, len(classes)))
    for path, row_labels, row_confidences in zip(paths, labels.tolist(), confidences.tolist(), strict=True):
        for label, confidence in zip(row_labels, row_confidences, strict=True):
            yield Prediction(path, classes[label], confidence)


def _is_predictions(file: Path) -> bool:
    """A table of the user's with the same headings would not have six decimals and this line ending in every row."""
    with file.open(newline="", encoding="utf-8", errors="replace") as table:
        if table.readline(100) != ",".join(Prediction._fields) + "\r\n":
            return False
        with suppress(csv.Error):
            return all(len(row) == 3 and re.fullmatch(r"[01]\.\d{6}", row[2]) for row in csv.reader(table))
    return False


def write_predictions(predictions: Iterable[Prediction], out: Path) -> int:
    """Unreadable images do not cost the rest."""
    count, failure, output = 0, None, Output(out, "a predictions file as fastuda writes it", _is_predictions)
    with (
        output.writing() as partial,
        partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as table,
    ):
        writer = csv.writer(table)
        writer.writerow(Prediction._fields)
        try:
            for path, label, confidence in predictions:
                writer.writerow([spreadsheet_safe(path), spreadsheet_safe(label), f"{confidence:.6f}"])
                count += 1
        except UnreadableImages as error:
            if not count:
                raise
            failure = error
    if failure:
        raise FastudaError(f"{failure} The other images' {count:,} rows are in {out}.") from failure
    return count
