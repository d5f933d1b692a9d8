"""Do the frozen defaults hold with 2, 7 or 345 classes, and on a long-tailed target? See docs/accuracy.md."""

import random
from pathlib import Path
from statistics import mean
from typing import Annotated

import checkout  # noqa: F401
import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from tabulate import tabulate

import fastuda
from fastuda.cli import options
from fastuda.data.readers import read_index

METHODS = ["source", "ncl", "mcc+leco"]
TAIL = 0.1  # the rarest class's share of its images
SIDE = 64
Settings = dict[str, object]


def office_subset(office31: Path, task: str, classes: int, draw: int, long_tail: bool, folder: Path) -> Settings:
    """Lists of randomly drawn classes. With a long tail, the target's classes shrink geometrically."""
    folder.mkdir(parents=True, exist_ok=True)
    settings: Settings = {}
    for role, domain in zip(("source", "target"), task.split(":"), strict=True):
        index, lines = read_index(office31 / domain), []
        for rank, label in enumerate(random.Random(draw).sample(range(len(index.classes)), classes)):
            rows = np.flatnonzero(index.labels == label)
            share = TAIL ** (rank / (classes - 1)) if long_tail and role == "target" else 1
            lines += [f"{index.paths[row]} {index.classes[label]}\n" for row in rows[: round(share * len(rows))]]
        settings[role] = file = folder / f"{role}.txt"
        file.write_text("".join(lines))
    return settings


def emblem(label: int, number: int, washed: bool) -> Image.Image:
    """A class is an arrangement of coloured shapes. The target's are pale, blurred and grainy."""
    design, jitter = np.random.default_rng(label), np.random.default_rng([label, number, washed])
    image = Image.new("RGB", (SIDE, SIDE), tuple(design.integers(0, 256, 3)))
    pen = ImageDraw.Draw(image)
    for _ in range(5):
        centre, radius = design.uniform(8, SIDE - 8, 2) + jitter.normal(0, 1.5, 2), design.uniform(4, 16, 2)
        shape = (pen.ellipse, pen.rectangle)[design.integers(2)]
        shape([*(centre - radius), *(centre + radius)], tuple(design.integers(0, 256, 3)))
    if not washed:
        return image
    pale = Image.blend(image, ImageOps.grayscale(image).convert("RGB"), 0.3).filter(ImageFilter.GaussianBlur(0.7))
    return Image.fromarray((np.asarray(pale) + jitter.normal(0, 5, (SIDE, SIDE, 3))).clip(0, 255).astype(np.uint8))


def emblems(classes: int, per_class: int, folder: Path) -> Settings:
    for role in ("source", "target"):
        for label in range(classes):
            (folder / role / str(label)).mkdir(parents=True, exist_ok=True)
            for number in range(per_class):
                if not (file := folder / role / str(label) / f"{number}.png").exists():
                    emblem(label, number, role == "target").save(file)
    return {"source": folder / "source", "target": folder / "target", "backbone": "resnet18.tv_in1k", "image_size": 56}


def cases(office31: Path, folder: Path) -> dict[str, list[Settings]]:
    def subsets(classes: int, long_tail: bool = False, draws: int = 1) -> list[Settings]:
        return [
            office_subset(office31, task, classes, draw, long_tail, folder / f"{classes}-{draw}-{long_tail}-{task[0]}")
            for task in ("amazon:webcam", "webcam:amazon")
            for draw in range(draws)
        ]

    return {
        "Office-31, 2 classes": subsets(2),
        "Office-31, 7 classes": subsets(7),
        "Office-31, long-tailed target": subsets(31, long_tail=True),
        "Office-31, 7 classes, long-tailed target": subsets(7, long_tail=True),
        "Office-31, 2 classes at 10 to 1": subsets(2, long_tail=True, draws=4),
        "Emblems, 345 classes": [emblems(345, 16, folder / "emblems")],
    }


def main(office31: Path, out: Annotated[Path, typer.Option()], overrides: options.Overrides = None) -> None:
    rows = []
    for number, (name, tasks) in enumerate(cases(office31, out / "data").items()):
        accuracies = []
        for place, task in enumerate(tasks):
            settings = task | options.settings(overrides, freeze_backbone=True)
            results = fastuda.sweep(methods=METHODS, out=out / f"{number}-{place}", **settings)
            accuracies.append([runs[0]["accuracy"] for runs in results.metrics.values()])
        worst = min(min(adapted) - source for source, *adapted in accuracies)
        rows.append([name, len(tasks), *map(mean, zip(*accuracies, strict=True)), worst])
    print(tabulate(rows, ["Case", "Tasks", *METHODS, "Worst change"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    typer.run(main)
