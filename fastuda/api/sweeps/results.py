"""A sweep's table, and its picks by a label-free score."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from tabulate import tabulate

from fastuda.api.sweeps.grid import Entry
from fastuda.evaluation.scores import SCORES
from fastuda.recipes import Benchmark
from fastuda.runtime.outputs import Output
from fastuda.runtime.text import markdown_safe, printable, spreadsheet_safe


def tables(out: Path) -> dict[str, Output]:
    """The files of a sweep's table, by form."""
    corner = "|".join(name.replace("_", " ") for name in ("accuracy", "mean_class_accuracy", "dev", *SCORES))
    heading = re.compile(rf"(\| |\\begin\{{tabular}}.*\n.*\n )?({corner}) *[,|&][^\n]*:[^\n]*[,|&] ?mean\b")

    def is_table(file: Path) -> bool:
        return bool(heading.match(file.read_text("utf-8", "replace")) and any(out.glob("*/*/seed*/")))

    return {form: Output(out / f"results.{form}", "a sweep's table", is_table) for form in ("md", "csv", "tex")}


def _mean_and_spread(values: list[float], digits: int, seeds: int) -> str:
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    short = f" from {len(values)} of {seeds} seeds" if len(values) < seeds else ""
    return f"{mean(values):.{digits}f}{spread}{short}" if values else "-"


class Results:
    """`metrics[row, task][seed]` is a finished run's metrics.json. A run that failed is given with None."""

    def __init__(
        self, runs: Sequence[tuple[Entry, dict[str, Any] | None]], benchmark: Benchmark | None, score: str
    ) -> None:
        self.benchmark, self.score = benchmark, score
        self.metrics: dict[tuple[str, str], dict[int, dict[str, Any]]] = defaultdict(dict)
        for entry, metrics in runs:
            if metrics:
                self.metrics[entry.row, entry.task][entry.seed] = metrics
        self.rows = list(dict.fromkeys(entry.row for entry, _ in runs))
        self.tasks = list(dict.fromkeys(entry.task for entry, _ in runs))
        self.seeds = len({entry.seed for entry, _ in runs})
        self.labelled = any(run["accuracy"] is not None for runs in self.metrics.values() for run in runs.values())
        self.metric = benchmark.metric if benchmark else "accuracy"

    def _values(self, row: str, task: str, name: str) -> dict[int, float]:
        found = {seed: (run | run["scores"]).get(name) for seed, run in self.metrics.get((row, task), {}).items()}
        return {seed: value for seed, value in found.items() if value is not None}

    def picks(self, score: str | None = None) -> dict[str, str | None]:
        """For each task, the row with the best mean score over its seeds, among those that never collapsed."""
        name, picks = score or self.score, {}
        for task in self.tasks:
            means = {
                row: mean(values.values())
                for row in self.rows
                if (values := self._values(row, task, name))
                and not any(run["collapse"] for run in self.metrics[row, task].values())
            }
            picks[task] = max(means, key=means.__getitem__, default=None)
        return picks

    def table(self) -> list[list[str]]:
        """Headings, then a line a row: mean ± standard deviation over seeds, and (the published figure)."""
        name, digits = (self.metric, 1) if self.labelled else (self.score, 3)
        published = self.benchmark.published if self.benchmark else {}
        published_tasks = self.benchmark.published_tasks if self.benchmark else {}
        lines = [[name.replace("_", " "), *map(printable, self.tasks), "mean", "published mean"]]
        for row in self.rows:
            by_task = [self._values(row, task, name) for task in self.tasks]
            cells = [
                _mean_and_spread(list(values.values()), digits, self.seeds)
                + (f" ({figure})" if (figure := published_tasks.get(row, {}).get(task)) else "")
                for task, values in zip(self.tasks, by_task, strict=True)
            ]
            complete = set.intersection(*map(set, by_task))
            overall = _mean_and_spread(
                [mean(values[seed] for values in by_task) for seed in complete], digits, self.seeds
            )
            lines.append([printable(row), *cells, overall, self._published_mean(row)])
        return lines if published else [line[:-1] for line in lines]

    def _published_mean(self, row: str) -> str:
        """Over the tasks of this table, and no others."""
        if self.benchmark and set(self.tasks) == set(self.benchmark.task_names):
            return str(self.benchmark.published.get(row, "-"))
        figures = self.benchmark.published_tasks.get(row, {}) if self.benchmark else {}
        return f"{mean(figures[task] for task in self.tasks):.1f}" if figures.keys() >= set(self.tasks) else "-"

    def text(self, form: str) -> str:
        """The table as `md`, `csv` or `tex`."""
        headings, *lines = self.table()
        if form == "csv":
            buffer = io.StringIO()
            cells = ([spreadsheet_safe(cell) if cell != "-" else "" for cell in line] for line in (headings, *lines))
            csv.writer(buffer, lineterminator="\n").writerows(cells)
            return buffer.getvalue()
        if form == "tex":
            return tabulate(lines, headings, "latex_booktabs", disable_numparse=True).replace("±", r"$\pm$") + "\n"
        headings, *lines = (list(map(markdown_safe, line)) for line in (headings, *lines))
        return tabulate(lines, headings, "github", disable_numparse=True) + "\n"

    def write(self, out: Path) -> None:
        for form, table in tables(out).items():
            with table.writing() as partial:
                partial.write_text(self.text(form), "utf-8")
