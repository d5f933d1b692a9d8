"""The default method on uneven targets, with a backbone that trains, against `source`. See docs/accuracy.md."""

from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import checkout  # noqa: F401
import numpy as np
import typer
from regimes import PAIRS, Task
from tables import Save, show

import fastuda
from fastuda.cli import options
from fastuda.data.index import UNLABELLED
from fastuda.data.readers import read_index

SMALL = {"backbone": "resnet18.tv_in1k", "image_size": 96}
# A step of `source` costs less, so it gets more of them.
RUNS = {
    "`source`": {"method": "source", "steps": 200, "holdout": 0},
    "Frozen `source`": {"method": "source", "freeze_backbone": True},
    "Frozen `auto`": {"freeze_backbone": True},
    "`auto`": {"steps": 120},
}
REGIMES = [
    ("even", "tail 50", "open"),
    ("absent", "dominant", "two at 10 to 1"),
    ("even", "tail 10", "dominant"),
    ("tail 50", "absent", "two"),
]


def records(task: Task, data: Path) -> list[list[dict[str, str]]]:
    """The source, the target, and the target's images of known classes."""
    source, target = read_index(data / task.source), read_index(data / task.target)
    chosen = task.select(source.labels, target.labels)
    known = chosen.target_rows[chosen.target_labels != UNLABELLED]
    return [
        [{"path": index.paths[row], "label": index.classes[index.labels[row]]} for row in rows]
        for index, rows in ((source, chosen.source_rows), (target, chosen.target_rows), (target, known))
    ]


def main(
    data: Path, out: Annotated[Path, typer.Option()], overrides: options.Overrides = None, save: Save = False
) -> None:
    """DATA holds office31/, pacs/ and waste/. The same command continues after a stop."""
    rows: list[list[Any]] = []
    for (source, target), regimes in zip(PAIRS["set aside"], REGIMES, strict=True):
        for regime in regimes:
            labelled, unlabelled, scored = records(Task(source, target, regime), data)
            row: list[Any] = [f"{Path(source).name} to {Path(target).name}, {regime}"]
            for number, settings in enumerate(RUNS.values()):
                # `source` never sees the target, so one run serves all tasks with the same source images.
                shared = settings.get("method") == "source"
                name = f"{source}-{len(labelled)}" if shared else f"{source}-{regime}"
                given = SMALL | settings | options.settings(overrides) | {"out": out / f"{name}-{number}"}
                run = fastuda.train(labelled, labelled[:9] if shared else unlabelled, resume=True, **given)
                row.append(run.evaluate(scored)["accuracy"])
            rows.append([*row, row[-1] - row[1], run.metrics["estimated_accuracy"] - run.metrics["accuracy"]])
            print(rows[-1], flush=True)
    columns = np.array([row[1:] for row in rows]).T.tolist()
    summary = ["Mean, without the sign in the last column", *map(mean, columns[:-1]), mean(map(abs, columns[-1]))]
    show("fine-tuned", ["Task", *RUNS, "Gain over `source`", "Error of its estimate"], [*rows, summary], save)


if __name__ == "__main__":
    typer.run(main)
