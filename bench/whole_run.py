"""The user's wait outside the steps, through the CLI and through the Python API. See docs/speed.md."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import checkout  # noqa: F401
import numpy as np
import torch
import typer
from PIL import Image
from plain_data import Domain
from tables import Save, show
from time_to_accuracy import QUICK

import fastuda
from fastuda.api.assembly import assemble
from fastuda.api.doctor import describe_machine
from fastuda.api.job import Job, make_job
from fastuda.cli import options
from fastuda.data.readers import read_index
from fastuda.models.preprocessing import sides
from fastuda.recipes.settings import make_config
from fastuda.runs.journal import Journal
from fastuda.training.team import Team


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def command(*words: object) -> float:
    return seconds(
        lambda: subprocess.run([sys.executable, "-m", "fastuda", *map(str, words)], check=True, capture_output=True)
    )


@torch.no_grad()
def usual_pass(job: Job) -> None:
    """How research code evaluates or fills a bank: a DataLoader with 4 workers, and fp32."""
    target = Domain(job.task.target, job.model.preprocessing, torch.device(job.config.device), tuned=False)
    network = job.model.network.to(job.config.device).eval()
    for _, _, images in target.loader(["centre"], 32):
        network(target.on_device([images])).p.cpu()


def main(source: Path, target: Path, overrides: options.Overrides = None, save: Save = False) -> None:
    print(describe_machine())
    given = {
        "source": source,
        "target": target,
        "pretrained": False,
        "method": "ncl",
        **QUICK,
        **options.settings(overrides),
    }
    job = make_job(make_config(given))
    usual = seconds(lambda: usual_pass(job))  # first, as fastuda tunes this process's allocator
    with TemporaryDirectory() as folder:
        scratch, os.environ["FASTUDA_CACHE"] = Path(folder), f"{folder}/cache"
        team = Team(job.config.device, job.config.precision)
        rows: list[list[object]] = [
            ["fastuda --help", None, median(command("--help") for _ in range(5))],
            ["Index both domains", seconds(lambda: [read_index(source), read_index(target)])],
            ["Open the data, cold cache", seconds(lambda: assemble(job, team))],
            ["Open the data, warm cache", seconds(lambda: assemble(job, team))],
        ]
        parts = assemble(job, team)
        rows.append(["Fill the target's banks", seconds(parts.surveyor.survey().target), None, usual])
        with closing(Journal(scratch)) as checkpoints:
            rows.append(
                ["Checkpoint: the loop's pause", seconds(lambda: checkpoints.save(1, parts.engine.step.state(), {}))]
            )
            rows.append(["Checkpoint: the background write", seconds(checkpoints.wait)])

        short, run = given | {"steps": 1, "method": "source"}, scratch / "run"
        words = [f"--set={key}={value}" for key, value in short.items()]
        api = seconds(lambda: fastuda.train(**short, out=run))
        rows.append(["A whole run of one step", api, command("train", *words, "--out", scratch / "other")])
        rows.append(["eval", seconds(lambda: fastuda.load(run).evaluate(target)), command("eval", run, target), usual])
        for precision in ("fp32", "auto"):
            api = seconds(lambda precision=precision: fastuda.load(run).predict(target, precision=precision))
            cli = command("predict", run, target, "--precision", precision, "--out", scratch / "p.csv")
            rows.append([f"predict --precision {precision}", api, cli, usual])
        loaded, image = fastuda.load(run), np.asarray(Image.open(job.task.target.paths[0]))
        view = torch.zeros(1, *sides(job.config.image_size), 3).permute(0, 3, 1, 2)
        one = median(seconds(lambda: loaded.predict(image, device="cpu")) for _ in range(21))
        bare = median(seconds(lambda: torch.no_grad()(loaded.model.network)(view)) for _ in range(21))
        rows.append(["One image in memory, in ms; usual is the bare network", 1000 * one, None, 1000 * bare])
    cells = [[title, *(f"{each:.2f}" if each else "" for each in [*times, None, None][:3])] for title, *times in rows]
    show("whole-run", ["Seconds", "Python API", "CLI", "usual"], cells, save)


if __name__ == "__main__":
    typer.run(main)
