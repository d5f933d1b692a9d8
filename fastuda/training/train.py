"""One run from start to end."""

import shutil
import time
from contextlib import ExitStack, closing
from itertools import starmap
from pathlib import Path

from accelerate import Accelerator
from torch import nn

from fastuda import layout
from fastuda.backends import part_name
from fastuda.config import BACKEND_SETTINGS, Config, flatten
from fastuda.console import is_first_process, say, warn
from fastuda.errors import machine_errors
from fastuda.storage import write_json, write_text
from fastuda.training import folder
from fastuda.training.checkpoints import Checkpoint, Checkpoints
from fastuda.training.feed import open_feed
from fastuda.training.job import Job, make_job
from fastuda.training.launch import launched_processes, make_accelerator, on_first
from fastuda.training.loop import Loop
from fastuda.training.peers import fail_together, wait_for_all
from fastuda.training.results import record_after
from fastuda.training.trainer import Trainer


def run_training(config: Config, out: Path, resume: bool, module: nn.Module | None = None) -> None:
    """Train into `out`. With `resume`, continue the run that is there, and leave a finished one as it is."""
    started = time.perf_counter()
    with machine_errors(" with --resume"):
        if launched_processes() == 1:  # among several processes, the first checks once it owns the folder
            folder.check_folder(out, resume)
        job = make_job(config, module, folder.stored_settings(out) if resume else None)
        accelerator = make_accelerator(job.config, out)

    with fail_together(accelerator), machine_errors(" with --resume"), ExitStack() as stack:

        def claim() -> bool:
            """Whether there is work to do."""
            finished = resume and (out / layout.METRICS).exists()
            if not finished:
                stack.enter_context(folder.own_folder(out, resume))
            folder.require_same_settings(out, job)
            if (out / layout.METRICS).exists():
                folder.require_same_data(
                    out, folder.describe_data(open_feed(job, accelerator.device), job.task.classes.names)
                )
                say(f"{out} is already finished.")
                return False
            return True

        if on_first(accelerator, claim):
            _train(job, accelerator, out, stack.enter_context(closing(Checkpoints(out / layout.CHECKPOINTS))), started)
        wait_for_all()
        accelerator.wait_for_everyone()


def _backends(config: Config, processes: int) -> dict[str, object]:
    return config.model_dump(include=BACKEND_SETTINGS) | {"processes": processes}


def _train(job: Job, accelerator: Accelerator, out: Path, checkpoints: Checkpoints, started: float) -> None:
    config, task = job.config, job.task
    sizes = f"{len(task.source):,} source and {len(task.target):,} target images, {len(task.classes.names):,} classes"
    say(f"{config.method}: {sizes}")
    trainer = Trainer(job, accelerator)
    say("Back ends: " + ", ".join(starmap(part_name, _backends(job.config, accelerator.num_processes).items())))

    def start() -> tuple[Checkpoint | None, list[int]]:
        data = folder.describe_data(trainer.feed, task.classes.names)
        resumed_from = folder.require_same_data(out, data)
        if checkpoint := checkpoints.latest():
            resumed_from.append(checkpoint.header["step"])
            say(f"Resuming from step {resumed_from[-1]}.")
        folder.record_start(out, job, data, resumed_from)
        return checkpoint, resumed_from

    checkpoint, resumed_from = on_first(accelerator, start)
    accelerator.init_trackers("fastuda", {key: str(value) for key, value in flatten(config.settings()).items()})
    loop = Loop(trainer, out, checkpoints, checkpoint)
    del checkpoint
    prepared = time.perf_counter()
    position = loop.run()
    trained = time.perf_counter()
    metrics = record_after(trainer, out)
    if not is_first_process():
        return

    if skipped := int(trainer.step.guard.skipped):
        warn(f"{skipped} step(s) had a loss or gradient that was not finite, and were skipped.")
    metrics |= {
        "images_per_second": position.images / position.seconds,
        "backends": _backends(job.config, accelerator.num_processes),
        "steps": position.step,
        "skipped_steps": skipped,
        "resumed_from": resumed_from,
        "seconds": {
            "prepare": prepared - started,
            "setup": loop.setup_seconds,
            "train": trained - prepared - loop.setup_seconds,
            "evaluate": time.perf_counter() - trained,
        },
    }
    final = {"accuracy": metrics["accuracy"], **metrics["scores"]}
    accelerator.log({f"final/{name}": value for name, value in final.items() if value is not None}, step=position.step)
    for tracker in accelerator.trackers:
        tracker.finish()
    write_text(out / layout.CONFIG, job.config.to_toml())  # a pick may have given way since the start
    write_json(out / layout.METRICS, {"format_version": layout.METRICS_VERSION, **metrics})
    shutil.rmtree(checkpoints.folder)
