"""A small record of how the model sees both domains, for the report. It holds paths of images, never pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastuda.evaluation.estimates import Opinion
from fastuda.losses.plain import neighbor_weights
from fastuda.memory.search import torch_search
from fastuda.methods.survey import Embeddings

SOURCE_SAMPLE = 512
TARGET_SAMPLE = 1024
SHOWN_QUERIES = 6
SHOWN_NEIGHBORS = 8
SHOWN_IMAGES = 24
SHOWN_A_CLASS = 3  # of the most certain images, and of the least
MOST_CANDIDATES = 8192

# An image's path, predicted class, confidence and weight as a neighbour.
Example = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    classes: list[str]
    source_z: Tensor
    source_labels: Tensor
    source_accuracy: float | None
    target_z: Tensor
    target_predictions: Tensor  # of the rows of target_z
    class_counts: Tensor  # of predictions on the whole target
    neighborhoods: list[list[Example]]
    uncertain: list[Example]
    confusion: Tensor = field(default_factory=lambda: torch.zeros(0, 3, dtype=torch.int64))
    true_classes: list[str] = field(default_factory=list)
    pixel_range: Sequence[float] | None = None  # of the target's deep images
    # Version 1 has none of these.
    source_counts: Tensor = field(default_factory=Tensor)
    extremes: list[list[Example]] = field(default_factory=list)  # of each class, from the most certain to the least
    strangers: list[Example] = field(default_factory=list)
    # Target images that `suggest` picks from.
    candidates: list[str] = field(default_factory=list)
    candidate_points: Tensor = field(default_factory=Tensor)
    candidate_chances: Tensor = field(default_factory=Tensor)

    def with_confusion(self, confusion: Tensor, names: tuple[str, ...]) -> "Snapshot":
        return replace(self, confusion=confusion, true_classes=list(names))

    def with_opinion(self, opinion: Opinion, paths: list[str], p: Tensor) -> "Snapshot":
        return replace(
            self,
            strangers=_examples(paths, p, opinion.trust.argsort()[:SHOWN_IMAGES]),
            candidates=paths[:MOST_CANDIDATES],
            candidate_points=opinion.points[:MOST_CANDIDATES].half(),
            candidate_chances=opinion.chances[:MOST_CANDIDATES].clone(),
        )


def _examples(paths: list[str], p: Tensor, rows: Tensor) -> list[Example]:
    chosen = p[rows.to(p.device)]
    columns = (each.tolist() for each in (rows, *chosen.max(1), neighbor_weights(chosen)))
    return [
        {"path": paths[row], "label": label, "confidence": confidence, "weight": weight}
        for row, confidence, label, weight in zip(*columns, strict=True)
    ]


def take_snapshot(
    classes: tuple[str, ...], source: tuple[Embeddings, Tensor] | None, target: Embeddings, paths: list[str], k: int
) -> Snapshot:
    """`source` comes with its labels. Pictures are picked among the first target images, which have `paths` and z."""
    confidence, predictions = (tensor.cpu() for tensor in target.p.max(1))
    nearest = torch_search(target.z[:SHOWN_QUERIES], target.z, min(k, SHOWN_NEIGHBORS, len(paths)))
    surest_first = confidence[: len(paths)].argsort(descending=True, stable=True)
    by_class = surest_first[predictions[surest_first].argsort(stable=True)]
    members = by_class.split(predictions[by_class].bincount(minlength=len(classes)).tolist())
    ends = (torch.cat([rows[:SHOWN_A_CLASS], rows[SHOWN_A_CLASS:][-SHOWN_A_CLASS:]]) for rows in members)
    seen, labels = source or (Embeddings(target.z[:0], target.p[:0]), predictions[:0])
    return Snapshot(
        classes=list(classes),
        source_z=seen.z.half().cpu(),
        source_labels=labels.clone(),
        source_accuracy=100 * float((seen.p.argmax(1).cpu() == labels).float().mean()) if source else None,
        target_z=target.z[:TARGET_SAMPLE].half().cpu(),
        target_predictions=predictions[: min(TARGET_SAMPLE, len(paths))],
        class_counts=torch.bincount(predictions, minlength=len(classes)),
        neighborhoods=[_examples(paths, target.p, rows) for rows in nearest],
        uncertain=_examples(paths, target.p, surest_first.flip(0)[:SHOWN_IMAGES]),
        extremes=[_examples(paths, target.p, rows) for rows in ends],
    )
