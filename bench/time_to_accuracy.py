"""Accuracy against the user's wait: each contender is a whole command, from cold caches. See docs/speed.md."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from checkout import ROOT
from tables import Save, show
from typer import Option

from fastuda.cli import options
from fastuda.runtime.storage import write_json

FULL = {"backbone": "resnet50.tv_in1k", "image_size": 224}
QUICK = {"backbone": "resnet18.tv_in1k", "image_size": 112}
CACHES = ("FASTUDA_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
LOOPS = {"tuned": "Tuned PyTorch loop", "usual": "Usual PyTorch loop"}
TITLES = {
    "frozen": "fastuda, frozen",
    "default": "fastuda",
    "ncl": "fastuda, `ncl`",
    **LOOPS,
    "earlier-frozen": "Earlier fastuda, frozen",
    "earlier": "Earlier fastuda",
}

# Pairs of seconds and accuracy. The last is the finished model's.
Curve = list[list[float]]


def run(name: str, settings: dict[str, Any], steps: int, earlier: Path | None) -> Curve:
    ncl = {"method": "ncl", "steps": steps, "holdout": 0}
    own = {"freeze_backbone": True, "steps": None} if name.endswith("frozen") else {} if name == "default" else ncl
    words = [f"--set={key}={value}" for key, value in (settings | own).items() if value is not None]
    with TemporaryDirectory() as scratch:
        out, home = Path(scratch, "out"), earlier if name.startswith("earlier") else ROOT
        program = ["bench/plain_loop.py", out, *["--tuned"] * (name == "tuned")] if name in LOOPS else None
        environment = os.environ | {cache: f"{scratch}/{cache}" for cache in CACHES}
        command = [sys.executable, *(program or ["-m", "fastuda", "train", "--out", out]), *words]
        started = time.time()  # the loops read the same clock
        subprocess.run(command, cwd=home, env=environment, check=True, stdout=sys.stderr)
        if program:
            return [[moment - started, accuracy] for moment, accuracy in json.loads(out.read_text())]
        return [[time.time() - started, json.loads((out / "metrics.json").read_text())["accuracy"]]]


def draw(races: dict[str, dict[str, Curve]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 1 + 3 * len(races)), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(len(races), squeeze=False)[:, 0], races.items(), strict=True):
        for name, curve in curves.items():
            number, label = list(TITLES).index(name), TITLES[name].replace("`", "")
            style = {"color": f"C{number}", "marker": "oDs^vPX"[number], "markersize": 8, "markevery": [-1]}
            axes.plot(*zip(*curve, strict=True), linestyle="-" if name in LOOPS else "none", label=label, **style)
        axes.set(xlabel="Seconds from the command, with cold caches", ylabel="Target accuracy, %", title=title)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)


def main(
    data: Path,
    tasks: Annotated[list[str], typer.Argument(help="SOURCE:TARGET or SOURCE:TARGET:BACKBONE, within DATA.")],
    quick: Annotated[bool, Option("--quick", help="ResNet-18 at 112 px, in place of ResNet-50 at 224 px.")] = False,
    steps: Annotated[int, Option(help="Of the contenders that train with ncl.")] = 400,
    contenders: Annotated[str, Option(help=", ".join(TITLES))] = "frozen,default,tuned,usual",
    earlier: Annotated[Path | None, Option(help="The checkout of an earlier fastuda.")] = None,
    out: Annotated[Path | None, Option("--json", help="Keep the curves here, and skip those that it has.")] = None,
    plot: Path | None = None,
    overrides: options.Overrides = None,
    name: Annotated[str, Option(help="Of the table that --save keeps.")] = "time-to-accuracy",
    save: Save = False,
) -> None:
    """The targets' labels only score the models."""
    names = contenders.split(",")
    if unknown := [each for each in names if each not in TITLES or (each.startswith("earlier") and not earlier)]:
        raise typer.BadParameter(f"{unknown[0]} is no contender, or needs --earlier.")
    measured, races = json.loads(out.read_text()) if out and out.exists() else {}, {}
    for task in tasks:
        source, target, *backbone = task.split(":")
        settings = {"source": data.resolve() / source, "target": data.resolve() / target}
        settings |= (
            (QUICK if quick else FULL) | dict(zip(["backbone"], backbone, strict=False)) | options.settings(overrides)
        )
        title = f"{Path(source).name} to {Path(target).name}, {settings['backbone']} at {settings['image_size']} px"
        curves = measured.setdefault(title, {})
        for each in names:
            curves[each] = curves.get(each) or run(each, settings, steps, earlier)
            if out:
                write_json(out, measured)
        races[title] = {each: curves[each] for each in names}
    rows = [
        [title, *(f"{curve[-1][1]:.1f} in {curve[-1][0]:.0f} s" for curve in curves.values())]
        for title, curves in races.items()
    ]
    show(name, ["Accuracy in percent", *map(TITLES.get, names)], rows, save)
    if plot:
        draw(races, plot)


if __name__ == "__main__":
    typer.run(main)
