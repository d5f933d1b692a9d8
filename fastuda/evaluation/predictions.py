"""Predictions, and their CSV file."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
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


def doubtful(p: Tensor) -> Tensor:
    """The images to abstain on: those whose confidence is nearer to a blind guess than to certainty."""
    return p.amax(1) < (1 + 1 / p.shape[1]) / 2


def rank(
    paths: Sequence[str], p: Tensor, classes: Sequence[str], top_k: int, abstain: bool = False
) -> Iterator[Prediction]:
    """An image that is abstained on gets one prediction, whose label is empty."""
    confidences, labels = (each.tolist() for each in p.topk(min(top_k, len(classes))))
    for row, (path, doubt) in enumerate(zip(paths, doubtful(p).tolist(), strict=True)):
        if abstain and doubt:
            yield Prediction(path, "", confidences[row][0])
        else:
            yield from map(Prediction, repeat(path), (classes[label] for label in labels[row]), confidences[row])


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
