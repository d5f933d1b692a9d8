"""How far below a task's best run does each label-free score's pick fall? Reads a finished, labelled sweep."""

from collections import defaultdict
from pathlib import Path
from statistics import mean

import checkout  # noqa: F401
import typer
from tabulate import tabulate

import fastuda
from fastuda.api.sweeps.grid import Entry
from fastuda.api.sweeps.results import Results
from fastuda.evaluation.scores import SCORES


def main(sweep: Path) -> None:
    runs, accuracies = [], defaultdict(list)
    for file in sorted(sweep.glob("*/*/seed*/metrics.json")):
        run, (task, row) = fastuda.load(file.parent), file.parts[-4:-2]
        runs.append((Entry(row, task, run.config.seed, {}), run.metrics))
        accuracies[row, task].append(run.metrics["accuracy"])
    results, lines = Results(runs, None, "information"), []
    for score in SCORES:
        regrets = [
            max(mean(accuracies[row, task]) for row in results.rows) - mean(accuracies[pick, task])
            for task, pick in results.picks(score).items()
        ]
        lines.append([score, *regrets, mean(regrets)])
    print(tabulate(lines, ["Score", *results.tasks, "mean"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    typer.run(main)
