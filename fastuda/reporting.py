"""`fastuda.report`: one self-contained HTML page about one run, or several side by side."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastuda import layout
from fastuda.config import flatten
from fastuda.data.reader import PathLike
from fastuda.errors import FastudaError, machine_errors
from fastuda.evaluation import figures
from fastuda.evaluation.snapshot import Snapshot
from fastuda.run import Run, load
from fastuda.storage import write_text

MARK = '<!doctype html><meta name="generator" content="fastuda">'
TABLE_CLASSES = 40  # beyond this, the confusion matrix is a picture
LISTED_CLASSES = 400


def report(*runs: PathLike | Run, out: PathLike | None = None) -> Path:
    """Write the page, by default into a single run's folder or else the current one, and return its path."""
    opened = [run if isinstance(run, Run) else load(run) for run in runs]
    if not opened:
        raise FastudaError("Give at least one run.")
    page = Path(out) if out else (opened[0].folder if len(opened) == 1 else Path()) / "report.html"
    with machine_errors():
        if page.exists() and not page.read_bytes().startswith(MARK.encode()):
            raise FastudaError(f"{page} exists and is not a fastuda report. Give another --out.")
        columns = [_describe(run, number, opened) for number, run in enumerate(opened)]
        logs = [list(map(json.loads, (run.folder / layout.LOG).read_text().splitlines())) for run in opened]
        logged = dict.fromkeys(name for log in logs for name in log[-1] if name != "step")
        settings = [flatten(run.config.settings()) for run in opened]
        keys = dict.fromkeys(key for each in settings for key in each)
        template = Environment(
            loader=PackageLoader("fastuda", "evaluation"), autoescape=True, undefined=StrictUndefined
        )
        html = template.get_template("report.html").render(
            runs=columns,
            curves={name: figures.curve(logs, name) for name in logged},
            settings={key: [each.get(key, "") for each in settings] for key in keys},
            thumbnail=figures.thumbnail,
        )
        write_text(page, MARK + html.encode(errors="replace").decode())
    return page


def _describe(run: Run, number: int, among: list[Run]) -> dict[str, Any]:
    after = Snapshot.load(run.folder / layout.AFTER)
    before = Snapshot.load(run.folder / layout.BEFORE) if (run.folder / layout.BEFORE).exists() else None
    stages = {"before": before, "after": after} if before else {"after": after}
    counts = {stage: snapshot.class_counts.tolist() for stage, snapshot in stages.items()}
    largest = after.class_counts.argsort(descending=True)[:LISTED_CLASSES].sort().values.tolist()
    cells = {(truth, predicted): count for truth, predicted, count in after.confusion.tolist()}
    totals = after.confusion[:, 0].bincount(after.confusion[:, 2], len(after.true_classes)).tolist()
    mistakes = sorted((pair for pair in cells if pair[0] != pair[1]), key=lambda pair: -cells[pair])[:10]
    named_alike = len({each.folder.name for each in among}) < len(among)
    return {
        "name": "/".join(run.folder.parts[-3:]) if named_alike else run.folder.name,
        "color": figures.run_color(number),
        "method": run.config.method,
        "metrics": run.metrics,
        "classes": after.classes,
        "listed": largest,
        "counts": counts,
        "most": max(map(max, counts.values())),
        "maps": {stage: figures.domain_map(snapshot) for stage, snapshot in stages.items()},
        "after": after,
        "cells": cells,
        "totals": totals,
        "mistakes": mistakes,
        "confusion_picture": figures.confusion_picture(after) if len(after.true_classes) > TABLE_CLASSES else None,
    }
