"""What a run records about its model: before adaptation, on the way, and after the last step."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.api.job import Job
from fastuda.api.surveying import Surveyor
from fastuda.data.index import UNLABELLED
from fastuda.data.task import SOURCE, TARGET, TEST
from fastuda.evaluation.collapse import find_collapse
from fastuda.evaluation.estimates import Opinion, estimates, opinion_of
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.scores import label_free_scores
from fastuda.evaluation.snapshot import SOURCE_SAMPLE, Snapshot, take_snapshot
from fastuda.methods.fitting.examples import Examples, even_sample
from fastuda.methods.fitting.neighbours import bank_limit, fit_neighbour_head, kept_of_source
from fastuda.methods.survey import Embeddings
from fastuda.models.fitted_heads import NeighbourHead
from fastuda.runs.journal import require_finite

CEILING_SAMPLE = 1024


class Assessment(NamedTuple):
    snapshot: Snapshot
    metrics: dict[str, Any]
    source_sample: Examples | None


def snapshot(job: Job, surveyor: Surveyor, target: Embeddings, source: Examples | None) -> Snapshot:
    """`target.z` may cover only the first rows. Rows are in hash order, so any stretch is a random sample."""
    images, head, shown = surveyor.images, job.model.network.head.eval(), None
    if source:
        source = source.taking(torch.from_numpy(even_sample(source.labels.numpy(), SOURCE_SAMPLE)))
        with torch.no_grad():
            view = head(source.features.to(target.p.device))
        shown = Embeddings(normalize(view.z, dim=1), view.p), source.labels
    paths = images.store.paths(images.datasets[TARGET].rows[: len(target.z)])
    taken = take_snapshot(job.task.classes.names, shown, target, paths, getattr(job.options.get("ncl"), "k", 5))
    counts = torch.from_numpy(job.task.labels(SOURCE)).bincount(minlength=head.classes)
    return replace(taken, pixel_range=job.ranges[TARGET], source_counts=counts)


def _tally(job: Job, surveyor: Surveyor, target_p: Tensor) -> Tally | None:
    """Target labels are read here alone. Images whose labels were handed over do not count."""
    task = job.task
    if not task.truth:
        return None
    unseen = task.unseen(task.scored)
    truth = task.truth.labels[task.files[task.scored].order][unseen]
    if (truth == UNLABELLED).all():
        return None
    tally, rows = Tally(task.truth.names, len(task.classes.names)), surveyor.images.rows(TEST)
    tally.add(surveyor.embed.collect(rows[unseen], torch.float32, p=len(unseen))[0] if task.test else target_p, truth)
    return tally


def progress_figures(job: Job, surveyor: Surveyor) -> dict[str, float]:
    """A point of the curve that `eval_every` logs."""
    rows = surveyor.images.datasets[TARGET].rows
    (p,) = surveyor.embed.collect(rows, torch.float32, p=len(rows))
    tally, figures = _tally(job, surveyor, p), {"mean_confidence": float(p.amax(1).mean())}
    return figures | {name: tally.metrics()[name] for name in ("accuracy", "mean_class_accuracy") if tally}


def estimate_ceiling(job: Job, surveyor: Surveyor, step: int) -> float:
    """The accuracy that `auto` would claim for a backbone that is about to adapt. Later, its features flatter it."""
    config = job.config
    if (
        config.freeze_backbone
        or isinstance(job.model.network.head, NeighbourHead)
        or not (step or config.starts_trained)
    ):
        return 1.0
    survey = surveyor.survey()
    problem = survey.problem(np.arange(min(len(surveyor.images.datasets[TARGET].rows), CEILING_SAMPLE)))
    return float(survey.once(lambda: opinion_of(fit_neighbour_head(problem), problem.target)).chances.mean())


def assess(job: Job, surveyor: Surveyor, before: Snapshot | None, ceiling: float) -> Assessment:
    head, images, team = job.model.network.head, surveyor.images, surveyor.embed.step.team
    rows, sample = images.datasets[TARGET].rows, bank_limit(head.classes)
    features, z, p = surveyor.embed.collect(rows, torch.float32, features=sample, z=sample, p=len(rows))
    require_finite(job.model.network.state_dict() | {"The model's output": p})
    problem = surveyor.problem(features.cpu())

    def consult() -> Opinion:
        """The head of `auto` judges every other model, on that model's own features."""
        if isinstance(head, NeighbourHead):
            return opinion_of(head, features, p)
        return opinion_of(fit_neighbour_head(problem), problem.target, p)

    opinion = team.on_first(consult)
    after = snapshot(job, surveyor, Embeddings(z, p), problem.source)
    after = after.with_opinion(opinion, images.store.paths(rows[:sample]), p)
    metrics: dict[str, Any] = {"accuracy": None, "mean_class_accuracy": None}
    if (tally := _tally(job, surveyor, p)) and job.task.truth:
        metrics, after = tally.metrics(), after.with_confusion(tally.confusion(), job.task.truth.names)
    (held_out,) = surveyor.embed.collect(images.held_out.rows, team.dtype, p=len(images.held_out.rows))
    right = held_out.argmax(1).cpu() == torch.as_tensor(images.held_out.labels)
    collapse = find_collapse(before, after, expects_even=not isinstance(head, NeighbourHead))
    metrics |= estimates(opinion, job.task.classes.names, collapse, ceiling) | {
        "source_accuracy": after.source_accuracy,
        "held_out_accuracy": 100 * float(right.double().mean()) if len(right) else None,
        "scores": label_free_scores(p),
        "collapse": collapse,
    }
    return Assessment(after, metrics, problem.source and kept_of_source(problem.source))
