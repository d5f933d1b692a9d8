"""What each term adds to a step, beside the floor, at Office-31's size. See docs/speed.md."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import checkout  # noqa: F401
import torch
import typer
from baselines import floor, head_step
from generated import write_data_set
from tables import Save, show
from throughput import QUICK
from torch.utils.benchmark import Timer

from fastuda.api.doctor import describe_machine
from fastuda.api.job import make_job
from fastuda.methods import Method
from fastuda.methods.registry import known_terms
from fastuda.recipes.settings import make_config


def milliseconds(step: Callable[[], object], seconds: float) -> float:
    for _ in range(5):
        step()
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    return 1000 * timer.blocked_autorange(min_run_time=seconds).median


def main(
    quick: Annotated[bool, typer.Option("--quick", help="ResNet-18 at 112 px.")] = False, save: Save = False
) -> None:
    print(describe_machine())
    with TemporaryDirectory() as folder:
        source, target = write_data_set("toy", Path(folder))
        job = make_job(
            make_config({"source": source, "target": target, "pretrained": False, **(QUICK if quick else {})})
        )
    device, width = torch.device(job.config.device), job.model.network.head.width
    backbone, sizes = milliseconds(floor(job, device), 3), (31, 2817, 795, 32)
    terms = [name for name, kind in known_terms().items() if not issubclass(kind, Method)]
    times = {method: milliseconds(head_step(method, sizes, width, device), 0.5) for method in ("source", *terms)}
    rows = [[f"`{method}`", time, 100 * time / backbone] for method, time in sorted(times.items(), key=itemgetter(1))]
    show("terms", ["Head and term", "ms", f"% of the floor's {backbone:.0f} ms"], rows, save)


if __name__ == "__main__":
    typer.run(main)
