"""Predictions, and their CSV file."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastuda.errors import FastudaError, UnreadableImages
from fastuda.storage import atomic
from fastuda.text import spreadsheet_safe


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float


def rank(paths: Sequence[str], p: Tensor, classes: Sequence[str], top_k: int) -> Iterator[Prediction]:
    confidences, labels = p.topk(min(top_k, len(classes)))
    for path, row_labels, row_confidences in zip(paths, labels.tolist(), confidences.tolist(), strict=True):
        for label, confidence in zip(row_labels, row_confidences, strict=True):
            yield Prediction(path, classes[label], confidence)


def write_predictions(predictions: Iterable[Prediction], out: Path) -> int:
    """An earlier predictions file is replaced, and any other file refused. Unreadable images do not cost the rest."""
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            if file.readline(100).strip() != ",".join(Prediction._fields).encode():
                raise FastudaError(f"{out} exists and is not a predictions file. Give another --out.")
    count, failure = 0, None
    with atomic(out) as partial, partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as table:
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
