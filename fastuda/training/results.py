"""What a run records about its model: before adaptation, and after the last step."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastuda.evaluation.collapse import find_collapse
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.scores import label_free_scores
from fastuda.evaluation.snapshot import SOURCE_SAMPLE, Snapshot, take_snapshot
from fastuda.methods.term import Embeddings
from fastuda.runs import files
from fastuda.training.checkpoints import require_finite
from fastuda.training.feed import TARGET, TEST
from fastuda.training.trainer import Trainer


def _snapshot(trainer: Trainer, target: Embeddings) -> Snapshot:
    feed = trainer.feed
    rows = feed.source_rows[:SOURCE_SAMPLE]  # rows are in hash order, so any stretch is a random sample
    source = trainer.embed(rows, trainer.job.config.precision)
    k = getattr(trainer.job.options.get("ncl"), "k", 5)
    labels, domain = torch.from_numpy(feed.labels[rows]), feed.store.domains[TARGET]
    snapshot = take_snapshot(trainer.job.task.classes.names, source, labels, target, domain.paths, k)
    return replace(snapshot, pixel_range=domain.range)


def record_before(trainer: Trainer, target: Embeddings, out: Path) -> None:
    snapshot = _snapshot(trainer, target)
    if trainer.accelerator.is_main_process:
        snapshot.save(out / files.BEFORE)


def record_after(trainer: Trainer, out: Path) -> dict[str, Any]:
    """Save the model, and return its metrics on the first process. Target labels are first read here."""
    feed, task = trainer.feed, trainer.job.task
    target = trainer.embed(feed.target_rows)
    judged = trainer.embed(feed.store.rows(TEST)) if task.test else target
    held_out = trainer.embed(feed.held_out_rows, trainer.job.config.precision)
    after = _snapshot(trainer, target)
    if not trainer.accelerator.is_main_process:
        return {}

    require_finite(trainer.job.model.network.state_dict() | {"The model's output": target.p})
    trainer.job.model.save(out / files.MODEL)
    metrics: dict[str, Any] = {"accuracy": None, "mean_class_accuracy": None}
    if task.truth:
        tally = Tally(task.truth.names, len(task.classes.names))
        tally.add(judged.p, task.truth.labels[task.files[-1].order])
        metrics = tally.metrics()
        after = after.with_confusion(tally.confusion(), task.truth.names)
    after.save(out / files.AFTER)
    before = Snapshot.load(out / files.BEFORE) if (out / files.BEFORE).exists() else None
    held_out_labels = torch.from_numpy(feed.labels[feed.held_out_rows])
    return metrics | {
        "source_accuracy": after.source_accuracy,
        "scores": label_free_scores(target, after.source_z, held_out, held_out_labels),
        "collapse": find_collapse(before, after),
    }
