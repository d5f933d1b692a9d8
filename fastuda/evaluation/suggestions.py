"""The target images that are most worth labelling, and their CSV file."""

import csv
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.runtime.outputs import Output
from fastuda.runtime.text import spreadsheet_safe

HEADINGS = ["path", "label"]
NEIGHBOURS = 30


def most_worth_labelling(points: Tensor, chances: Tensor, count: int) -> list[int]:
    """Each pick is the image that stands for the most doubt that the picks before it leave, so the best come first."""
    units, doubt = normalize(points.float(), dim=1), 1 - chances.float()
    found = [(part @ units.T).topk(min(NEIGHBOURS, len(units))) for part in units.split(1024)]
    cosines, neighbours = map(torch.cat, zip(*found, strict=True))
    likeness, covered = cosines.clamp_min(0), torch.zeros(len(units))
    picks: list[int] = []
    for _ in range(min(count, len(units))):
        gains = ((likeness - covered[neighbours]).clamp_min(0) * doubt[neighbours]).sum(1)
        gains[picks] = -1
        picks.append(best := int(gains.argmax()))
        covered[neighbours[best]] = torch.maximum(covered[neighbours[best]], likeness[best])
    return picks


def _is_blank(file: Path) -> bool:
    """Once the user has filled a label in, the file is theirs."""
    with file.open(newline="", encoding="utf-8", errors="replace") as table:
        rows = csv.reader(table)
        return next(rows) == HEADINGS and all(row[1:] == [""] for row in rows)


def suggestions_file(out: Path) -> Output:
    return Output(out, "a list of suggestions that is still blank", _is_blank)


def write_suggestions(paths: Sequence[str], output: Output) -> None:
    with (
        output.writing() as partial,
        partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as table,
    ):
        csv.writer(table).writerows([HEADINGS, *([spreadsheet_safe(path), ""] for path in paths)])
