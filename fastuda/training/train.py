"""One run from start to end."""

import time
from contextlib import ExitStack, closing
from itertools import starmap
from pathlib import Path

from accelerate import Accelerator
from torch import nn

from fastuda.backends import device_choices, part_name
from fastuda.config import BACKEND_SETTINGS, Config, flatten
from fastuda.console import is_first_process, say, warn
from fastuda.errors import machine_errors
from fastuda.runs import files
from fastuda.runs.folder import check_folder, own_folder
from fastuda.runs.identity import Stored, read_stored, record_start, require_same_run
from fastuda.storage import write_json, write_text
from fastuda.training.checkpoints import Checkpoint, Checkpoints
from fastuda.training.job import Job, check_settings, draft_job
from fastuda.training.launch import from_all, launched_processes, make_accelerator, on_first
from fastuda.training.loop import Loop
from fastuda.training.peers import fail_together, wait_for_all
from fastuda.training.results import record_after
from fastuda.training.trainer import Trainer


def run_training(config: Config, out: Path, resume: bool, module: nn.Module | None = None) -> bool:
    """Train into `out`. With `resume`, continue the run that is there. Returns False if that was already finished."""
    started = time.perf_counter()
    with machine_errors(" with --resume"):
        if launched_processes() == 1:  # among several processes, the first checks once it owns the folder
            check_folder(out, resume)
        stored = read_stored(out) if resume and is_first_process() else Stored()
        if not stored.finished:  # which may be on a machine that has more than this one
            check_settings(config)
        if launched_processes() > 1:
            stored = from_all(stored, device_choices(config.device, launched_processes())[0])[0]
        job = draft_job(config, module, stored.begun_in)
        require_same_run(out, stored, job.config, job.automatic, job.inputs)
        if stored.finished:
            return False
        job.pick_backends(stored.settings)
        accelerator = make_accelerator(job.config, out)

    with fail_together(accelerator), machine_errors(" with --resume"), ExitStack() as stack:

        def claim() -> Stored:
            stack.enter_context(own_folder(out, resume))
            now = read_stored(out)  # another job may have had the folder meanwhile
            require_same_run(out, now, job.config, job.automatic, job.inputs)
            return now

        if not (stored := on_first(accelerator, claim)).finished:
            checkpoints = stack.enter_context(closing(Checkpoints(out / files.CHECKPOINTS)))
            _train(job, accelerator, out, checkpoints, stored.resumed_from, started)
        wait_for_all()
        accelerator.wait_for_everyone()
    return not stored.finished


def _backends(config: Config, processes: int) -> dict[str, object]:
    return config.model_dump(include=BACKEND_SETTINGS) | {"processes": processes}


def _train(
    job: Job, accelerator: Accelerator, out: Path, checkpoints: Checkpoints, resumed_from: list[int], started: float
) -> None:
    config, task = job.config, job.task
    sizes = f"{len(task.source):,} source and {len(task.target):,} target images, {len(task.classes.names):,} classes"
    say(f"{config.method}: {sizes}")
    trainer = Trainer(job, accelerator)
    say("Back ends: " + ", ".join(starmap(part_name, _backends(job.config, accelerator.num_processes).items())))

    def start() -> Checkpoint | None:
        if checkpoint := checkpoints.latest():
            resumed_from.append(checkpoint.header["step"])
            say(f"Resuming from step {resumed_from[-1]}.")
        record_start(out, job.config, Stored({}, job.inputs, sorted(job.automatic), resumed_from, job.begun_in))
        return checkpoint

    checkpoint = on_first(accelerator, start)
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
    write_text(out / files.CONFIG, job.config.to_toml())  # a pick may have given way since the start
    write_json(out / files.METRICS, {"format_version": files.METRICS_VERSION, **metrics})
    checkpoints.remove()
