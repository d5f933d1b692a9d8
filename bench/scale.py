"""Indexing, start-up, memory and step time against the number of images. See docs/many-gpus.md.

Half the images are the source and half the target, in 345 classes. The files are tiny and the features are 64 wide, so
the figures show what grows with the data set and not what the backbone costs.
"""

import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import checkout  # noqa: F401
import torch
import typer
from baselines import head_step
from generated import Domain, write_domain
from tabulate import tabulate
from torch import nn

from fastuda.api.assembly import assemble
from fastuda.api.doctor import describe_machine
from fastuda.api.job import make_job
from fastuda.data.readers import read_index
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import keep_freed_memory
from fastuda.training.team import Team

CLASSES, BATCH, STEPS = 345, 32, 3


def peak_gb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def write_list(file: Path, folder: Path, aliases: int) -> Path:
    """Each alias is a link to the folder, so that a long list has distinct paths to real files."""
    index = read_index(folder)
    with file.open("w") as listing:
        for number in range(aliases):
            (alias := file.with_name(f"{file.stem}{number}")).symlink_to(folder)
            start = len(str(folder))
            listing.writelines(
                f"{alias.name}{path[start:]} {label}\n"
                for path, label in zip(index.paths, index.labels.tolist(), strict=True)
            )
    return file


def index_list(file: Path) -> dict[str, float]:
    started = time.perf_counter()
    index = read_index(file)
    return {"images": len(index), "index s": time.perf_counter() - started, "index GB": peak_gb()}


def step_on_features(images: int) -> dict[str, float]:
    keep_freed_memory()
    step = head_step("ncl", (CLASSES, images // 2, images // 2, BATCH), 64, torch.device("cpu"))
    step()
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    return {"ncl step s": (time.perf_counter() - started) / STEPS, "step GB": peak_gb()}


def start_up(source: Path, target: Path) -> dict[str, float]:
    """From the folders to the first step of NCL."""
    started = time.perf_counter()
    settings = {"source": source, "target": target, "backbone": "custom", "image_size": 8, "warmup": 0, "device": "cpu"}
    settings |= {"method": "ncl"}
    job = make_job(make_config(settings), nn.Sequential(nn.Flatten(), nn.Linear(192, 64)))
    parts = assemble(job, Team(job.config.device, job.config.precision))
    opened = time.perf_counter()
    parts.stages[0].refresh(parts.surveyor.survey())
    return {"open s": opened - started, "banks s": time.perf_counter() - opened, "GB": peak_gb()}


def main(images: int = 600_000) -> None:
    print(describe_machine())
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        scratch, os.environ["FASTUDA_CACHE"] = Path(folder), f"{folder}/cache"
        domain = Domain(images // 2, "jpg", (16, 16))
        source, target = (write_domain(scratch / "all" / name, domain, CLASSES, seed) for seed, name in enumerate("st"))
        rows = [{"cache": cache} | fresh.submit(start_up, source, target).result() for cache in ("cold", "warm")]
        print(tabulate(rows, "keys", "github", floatfmt=".1f"), flush=True)
        rows = []
        for aliases in (2, 20):
            file = write_list(scratch / f"list{aliases}-.txt", source, aliases)
            rows.append(
                fresh.submit(index_list, file).result() | fresh.submit(step_on_features, aliases * images // 2).result()
            )
        print(tabulate(rows, "keys", "github", floatfmt=".2f", intfmt=","))


if __name__ == "__main__":
    typer.run(main)
