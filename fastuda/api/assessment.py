"""What a run records about its model: before adaptation, and after the last step."""

from dataclasses import replace
from typing import Any

import torch

from fastuda.api.assembly import Assembly
from fastuda.api.data import TARGET, TEST
from fastuda.api.job import Job
from fastuda.evaluation.collapse import find_collapse
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.scores import label_free_scores
from fastuda.evaluation.snapshot import SOURCE_SAMPLE, Snapshot, take_snapshot
from fastuda.methods.survey import Embeddings
from fastuda.runs.journal import require_finite


def snapshot(job: Job, parts: Assembly, target: Embeddings) -> Snapshot:
    images = parts.images
    rows = images.source_rows[:SOURCE_SAMPLE]  # rows are in hash order, so any stretch is a random sample
    source = parts.embed(rows, parts.engine.step.team.dtype)
    k = getattr(job.options.get("ncl"), "k", 5)
    labels, domain = torch.from_numpy(images.labels[rows]), images.store.domains[TARGET]
    taken = take_snapshot(job.task.classes.names, source, labels, target, domain.paths, k)
    return replace(taken, pixel_range=domain.range)


def assess(job: Job, parts: Assembly, before: Snapshot | None) -> tuple[Snapshot, dict[str, Any]]:
    """The final model's snapshot and metrics. Target labels are first read here."""
    images, task = parts.images, job.task
    target = parts.embed(images.target_rows)
    judged = parts.embed(images.store.rows(TEST)) if task.test else target
    held_out = parts.embed(images.held_out_rows, parts.engine.step.team.dtype)
    after = snapshot(job, parts, target)
    require_finite(job.model.network.state_dict() | {"The model's output": target.p})

    metrics: dict[str, Any] = {"accuracy": None, "mean_class_accuracy": None}
    if task.truth:
        tally = Tally(task.truth.names, len(task.classes.names))
        tally.add(judged.p, task.truth.labels[task.files[-1].order])
        metrics = tally.metrics()
        after = after.with_confusion(tally.confusion(), task.truth.names)
    held_out_labels = torch.from_numpy(images.labels[images.held_out_rows])
    return after, metrics | {
        "source_accuracy": after.source_accuracy,
        "scores": label_free_scores(target, after.source_z, held_out, held_out_labels),
        "collapse": find_collapse(before, after),
    }
