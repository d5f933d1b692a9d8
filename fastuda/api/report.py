"""`fastuda.report`: one self-contained HTML page about one run, or several side by side."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastuda.api.run import Run, load
from fastuda.data.readers.packs import sample_finder
from fastuda.evaluation import figures
from fastuda.runs import files
from fastuda.runtime.errors import FastudaError, machine_errors
from fastuda.runtime.outputs import Output
from fastuda.runtime.sections import flatten
from fastuda.runtime.storage import PathLike, user_path

MARK = '<!doctype html><meta name="generator" content="fastuda">'
TABLE_CLASSES = 40  # beyond this, the confusion matrix is a picture
LISTED_CLASSES = 400


def report(*runs: PathLike | Run, out: PathLike | None = None) -> Path:
    """Write the page, by default into a single run's folder or else the current one, and return its path."""
    opened = [run if isinstance(run, Run) else load(run) for run in runs]
    if not opened:
        raise FastudaError("Give at least one run.")
    page = user_path(out) if out else (opened[0].folder if len(opened) == 1 else Path()) / "report.html"
    with machine_errors():
        output = Output(page, "a fastuda report", lambda file: file.read_bytes().startswith(MARK.encode()))
        output.check()
        columns = [_describe(run, number, opened) for number, run in enumerate(opened)]
        logs = [run.files.log() for run in opened]
        logged = dict.fromkeys(name for log in logs for name in log[-1] if name != "step")
        settings = [_without_places(flatten(run.config.settings())) for run in opened]
        keys = dict.fromkeys(key for each in settings for key in each)
        template = Environment(
            loader=PackageLoader("fastuda", "evaluation"), autoescape=True, undefined=StrictUndefined
        )
        template.filters["below"] = _below
        html = template.get_template("report.html").render(
            runs=columns,
            curves={name: figures.curve(logs, name) for name in logged},
            settings={key: [each.get(key, "") for each in settings] for key in keys},
            thumbnail=partial(figures.thumbnail, sample_finder()),
        )
        with output.writing() as file:
            file.write_bytes((MARK + html).encode(errors="replace"))
    return page


def _without_places(settings: dict[str, Any]) -> dict[str, Any]:
    """A report is passed on, so it names files but not the folders that lead to them."""
    kept = {key: value for key, value in settings.items() if key != "replace_prefix"}
    return {key: Path(value).name if str(value).startswith(os.sep) else value for key, value in kept.items()}


def _below(path: str, data: object) -> str:
    folder = str(data)
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else Path(path).name


def _describe(run: Run, number: int, among: list[Run]) -> dict[str, Any]:
    before, after = run.files.snapshot(files.BEFORE), run.files.snapshot(files.AFTER)
    if after is None:
        raise FastudaError(f"{run.folder} lacks {files.AFTER}, which the report is drawn from.")
    stages = {"before": before, "after": after} if before else {"after": after}
    counts = {stage: snapshot.class_counts.tolist() for stage, snapshot in stages.items()}
    largest = after.class_counts.argsort(descending=True)[:LISTED_CLASSES].sort().values.tolist()
    cells = {(truth, predicted): count for truth, predicted, count in after.confusion.tolist()}
    totals = after.confusion[:, 0].bincount(after.confusion[:, 2], len(after.true_classes)).tolist()
    mistakes = sorted((pair for pair in cells if pair[0] != pair[1]), key=lambda pair: -cells[pair])[:10]
    named_alike = len({each.folder.name for each in among}) < len(among)
    differing = min(len(Path(os.path.commonpath([each.folder for each in among])).parts), len(run.folder.parts) - 1)
    return {
        "name": "/".join(run.folder.parts[differing:][-3:]) if named_alike else run.folder.name,
        "target": run.config.target,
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
