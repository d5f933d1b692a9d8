"""`fastuda.report`: one self-contained HTML page about one run, or several side by side."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastuda.api.run import Run, load
from fastuda.data.readers.packs import sample_finder
from fastuda.evaluation import figures
from fastuda.evaluation.snapshot import Snapshot
from fastuda.runs import files
from fastuda.runtime.errors import FastudaError, machine_errors
from fastuda.runtime.outputs import Output
from fastuda.runtime.sections import flatten
from fastuda.runtime.storage import PathLike, user_path

MARK = '<!doctype html><meta name="generator" content="fastuda">'
TABLE_CLASSES = 40  # beyond this, the confusion matrix is a picture
LISTED_CLASSES = 400
PICTURED_CLASSES = 65
MOST_RUNS = 4  # side by side


def report(*runs: PathLike | Run, out: PathLike | None = None) -> Path:
    """Write the page, and return its path. A sweep's folder stands for all its finished runs.

    By default the page goes into the one folder that is given, or else into the current one.
    """
    opened = [each for run in runs for each in _runs_in(run)]
    if not opened:
        raise FastudaError("Give at least one run.")
    page = user_path(out) if out else _home(runs) / "report.html"
    with machine_errors():
        output = Output(page, "a fastuda report", lambda file: file.read_bytes().startswith(MARK.encode()))
        output.check()
        shown = _likeliest(opened)
        columns = [_describe(run, number, _name(run, opened)) for number, run in enumerate(shown)]
        logs = [run.files.log() for run in shown]
        logged = dict.fromkeys(name for log in logs for row in reversed(log) for name in row if name != "step")
        settings = [_without_places(flatten(run.config.settings())) for run in shown]
        keys = dict.fromkeys(key for each in settings for key in each)
        template = Environment(
            loader=PackageLoader("fastuda", "evaluation"), autoescape=True, undefined=StrictUndefined
        )
        template.filters["below"] = _below
        html = template.get_template("report.html").render(
            runs=columns,
            overview={_name(run, opened): run.metrics for run in opened} if len(opened) > len(shown) else {},
            curves={name: figures.curve(logs, name) for name in logged},
            settings={key: [each.get(key, "") for each in settings] for key in keys},
            thumbnail=partial(figures.thumbnail, sample_finder()),
        )
        with output.writing() as file:
            file.write_bytes((MARK + html).encode(errors="replace"))
    return page


def _runs_in(given: PathLike | Run) -> list[Run]:
    if isinstance(given, Run):
        return [given]
    swept = sorted(file.parent for file in user_path(given).glob(f"*/*/seed*/{files.METRICS}"))
    return list(map(load, swept or [user_path(given)]))


def _home(runs: Sequence[PathLike | Run]) -> Path:
    if len(runs) > 1:
        return Path()
    return runs[0].folder if isinstance(runs[0], Run) else user_path(runs[0])


def _likeliest(runs: list[Run]) -> list[Run]:
    """Of too many runs, those with the best estimates. Each target has its turn before any has a second."""
    ranked = sorted(runs, key=lambda run: -(run.metrics["estimated_accuracy"] or 0))
    turns = {
        run: [each.config.target for each in ranked[:place]].count(run.config.target)
        for place, run in enumerate(ranked)
    }
    chosen = sorted(ranked, key=turns.__getitem__)[:MOST_RUNS]
    return [run for run in runs if run in chosen]


def _name(run: Run, among: list[Run]) -> str:
    if len({each.folder.name for each in among}) == len(among):
        return run.folder.name
    differing = min(len(Path(os.path.commonpath([each.folder for each in among])).parts), len(run.folder.parts) - 1)
    return "/".join(run.folder.parts[differing:][-3:])


def _shares(run: Run, stages: dict[str, Snapshot]) -> dict[str, list[float]]:
    """Each kind of bar that the run has, with every class's share."""
    counts = {"source": stages["after"].source_counts} | {stage: each.class_counts for stage, each in stages.items()}
    shares = {kind: (each / each.sum()).tolist() for kind, each in counts.items() if each.any()}
    return shares | ({"estimated": list(estimated.values())} if (estimated := run.metrics["class_shares"]) else {})


def _without_places(settings: dict[str, Any]) -> dict[str, Any]:
    """A report is passed on, so it names files but not the folders that lead to them."""
    kept = {key: value for key, value in settings.items() if key != "replace_prefix"}

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return ", ".join(str(named(each)) for each in value)
        return Path(value).name if str(value).startswith(os.sep) else value

    return {key: named(value) for key, value in kept.items()}


def _below(path: str, data: object) -> str:
    folder = str(data)
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else Path(path).name


def _describe(run: Run, number: int, name: str) -> dict[str, Any]:
    before, after = run.files.snapshot(files.BEFORE), run.files.snapshot(files.AFTER)
    if after is None:
        raise FastudaError(f"{run.folder} lacks {files.AFTER}, which the report is drawn from.")
    stages = {"before": before, "after": after} if before else {"after": after}
    shares, largest = _shares(run, stages), after.class_counts.argsort(descending=True, stable=True).tolist()
    cells = {(truth, predicted): count for truth, predicted, count in after.confusion.tolist()}
    totals = after.confusion[:, 0].bincount(after.confusion[:, 2], len(after.true_classes)).tolist()
    mistakes = sorted((pair for pair in cells if pair[0] != pair[1]), key=lambda pair: -cells[pair])[:10]
    return {
        "name": name,
        "target": run.config.target,
        "color": figures.run_color(number),
        "method": run.config.method,
        "metrics": run.metrics,
        "classes": after.classes,
        "listed": largest[:LISTED_CLASSES],
        "pictured": [label for label in largest[:PICTURED_CLASSES] if after.extremes and after.extremes[label]],
        "shares": shares,
        "most": max(map(max, shares.values())),
        "maps": {stage: figures.domain_map(snapshot) for stage, snapshot in stages.items()},
        "after": after,
        "cells": cells,
        "totals": totals,
        "mistakes": mistakes,
        "confusion_picture": figures.confusion_picture(after) if len(after.true_classes) > TABLE_CLASSES else None,
    }
