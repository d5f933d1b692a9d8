"""One run, from top to bottom."""

import time
from contextlib import ExitStack, closing
from itertools import starmap

from torch import nn

from fastuda.api.assembly import assemble
from fastuda.api.assessment import assess, estimate_ceiling, progress_figures, snapshot
from fastuda.api.backends.choices import part_name
from fastuda.api.job import Job, check_settings, draft_job
from fastuda.evaluation.snapshot import SOURCE_SAMPLE
from fastuda.methods.stage import Stage
from fastuda.recipes.settings import BACKEND_SETTINGS, Config, completed
from fastuda.runs import files
from fastuda.runs.folder import RunFolder
from fastuda.runs.identity import Stored, require_same_run
from fastuda.runs.journal import Checkpoint, Journal
from fastuda.runtime.console import is_first_process, say, warn
from fastuda.runtime.devices import device_choices
from fastuda.runtime.errors import machine_errors
from fastuda.training.loop import Intervals, Loop, Position
from fastuda.training.team import Team, from_all, launched_processes


def run_training(config: Config, folder: RunFolder, resume: bool, module: nn.Module | None = None) -> bool:
    """Train into `folder`. With `resume`, continue the run that is there. Returns False if that was finished."""
    started = time.perf_counter()
    with machine_errors(" with --resume"):
        if launched_processes() == 1:  # among several processes, the first checks once it owns the folder
            folder.check_free(resume)
        stored = folder.stored(completed) if resume and is_first_process() else Stored()
        if not stored.finished:  # which may be on a machine that has more than this one
            check_settings(config)
        if launched_processes() > 1:
            stored = from_all(stored, device_choices(config.device, launched_processes())[0])[0]
        job = draft_job(config, module, stored.begun_in)
        require_same_run(folder.path, stored, job.asked)
        if stored.finished:
            return False
        job.pick_backends(stored.settings)
        team = Team(job.config.device, job.config.precision, config.trackers, folder.path)

    with team.failing_together(), machine_errors(" with --resume"), ExitStack() as stack:

        def claim() -> Stored:
            stack.enter_context(folder.owned(resume))
            now = folder.stored(completed)  # another job may have had the folder meanwhile
            require_same_run(folder.path, now, job.asked)
            return now

        if not (stored := team.on_first(claim)).finished:
            _train(job, team, folder, stack.enter_context(closing(Journal(folder.path))), stored, started)
        team.wait()
    return not stored.finished


def _train(job: Job, team: Team, folder: RunFolder, journal: Journal, stored: Stored, started: float) -> None:
    task = job.task
    sizes = f"{len(task.source or ()):,} source and {len(task.target):,} target images"
    sizes += f", {len(task.labelled):,} target labels" if task.labelled else ""
    say(f"{job.config.method}: {sizes}, {len(task.classes.names):,} classes")
    parts = assemble(job, team)
    say("Back ends: " + ", ".join(starmap(part_name, _backends(job.config, team).items())))

    def start() -> Checkpoint | None:
        if checkpoint := journal.latest():
            stored.resumed_from.append(checkpoint.header["step"])
            say(f"Resuming from step {stored.resumed_from[-1]}.")
        folder.write_state(job.asked, stored)
        folder.write_settings(job.config.settings())
        journal.start_log(checkpoint.header["log"] if checkpoint else [])
        return checkpoint

    position = Position()
    if checkpoint := team.on_first(start):
        position = Position(**checkpoint.header)
        parts.engine.step.restore(checkpoint.tensors, position.scaler)
    del checkpoint  # as large as the model
    team.start_trackers(job.asked.settings)
    first_adapting = next((stage for stage in parts.stages if stage.adapts), None)

    def refresh(stage: Stage) -> None:
        survey = parts.surveyor.survey()
        if stage is first_adapting and position.step == stage.steps.start:
            position.notes["ceiling"] = estimate_ceiling(job, parts.surveyor, position.step)
            if position.step:
                before = snapshot(job, parts.surveyor, survey.target(), parts.surveyor.source(SOURCE_SAMPLE))
                team.on_first(lambda: folder.write_snapshot(files.BEFORE, before))
        if stage.refresh:
            stage.refresh(survey)

    every = Intervals(job.config.log_every, job.config.checkpoint_every, job.config.eval_every)
    loop = Loop(parts.engine, journal, every, position, lambda: progress_figures(job, parts.surveyor))
    prepared = time.perf_counter()
    loop.run(parts.stages, refresh)
    trained = time.perf_counter()
    before = folder.snapshot(files.BEFORE) if team.is_first else None
    after, metrics, source_sample = assess(job, parts.surveyor, before, position.notes.get("ceiling", 1))
    if not team.is_first:
        return

    folder.write_model(job.model)
    folder.write_snapshot(files.AFTER, after)
    if source_sample:
        folder.write_source_sample(source_sample)
    if skipped := int(parts.engine.step.guard.skipped):
        warn(f"{skipped} step(s) had a loss or gradient that was not finite, and were skipped.")
    images = len(parts.surveyor.images.store)
    metrics |= {
        "images_per_second": position.images / position.seconds if position.step else images / (trained - started),
        "backends": _backends(job.config, team),
        "steps": position.step,
        "skipped_steps": skipped,
        "resumed_from": stored.resumed_from,
        "seconds": {
            "prepare": prepared - started,
            "setup": loop.setup_seconds,
            "train": trained - prepared - loop.setup_seconds,
            "evaluate": time.perf_counter() - trained,
        },
    }
    final = {name: metrics[name] for name in ("accuracy", "estimated_accuracy")} | metrics["scores"]
    team.track({f"final/{name}": value for name, value in final.items() if value is not None}, position.step)
    team.finish_trackers()
    folder.write_settings(job.config.settings())  # a pick may have given way since the start
    folder.write_metrics(metrics)
    journal.remove_checkpoints()


def _backends(config: Config, team: Team) -> dict[str, object]:
    return config.model_dump(include=BACKEND_SETTINGS) | {"processes": team.size}
