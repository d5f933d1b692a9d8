"""A small record of how the model sees both domains, for the report. It holds paths of images, never pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastuda.losses.plain import neighbor_weights
from fastuda.memory.search import torch_search
from fastuda.methods.survey import Embeddings

SOURCE_SAMPLE = 512
TARGET_SAMPLE = 1024
SHOWN_QUERIES = 6
SHOWN_NEIGHBORS = 8
SHOWN_UNCERTAIN = 24

# An image's path, predicted class, confidence and weight as a neighbour.
Example = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    classes: list[str]
    source_z: Tensor
    source_labels: Tensor
    source_accuracy: float
    target_z: Tensor
    target_predictions: Tensor  # of the rows of target_z
    class_counts: Tensor  # of predictions on the whole target
    neighborhoods: list[list[Example]]
    uncertain: list[Example]
    confusion: Tensor = field(default_factory=lambda: torch.zeros(0, 3, dtype=torch.int64))
    true_classes: list[str] = field(default_factory=list)
    pixel_range: Sequence[float] | None = None  # of the target's deep images

    def with_confusion(self, confusion: Tensor, names: tuple[str, ...]) -> "Snapshot":
        return replace(self, confusion=confusion, true_classes=list(names))


def take_snapshot(
    classes: tuple[str, ...], source: Embeddings, source_labels: Tensor, target: Embeddings, paths: list[str], k: int
) -> Snapshot:
    confidence, predictions = (tensor.cpu() for tensor in target.p.max(1))

    def example(row: int) -> Example:
        numbers = {"confidence": float(confidence[row]), "weight": float(neighbor_weights(target.p[row]))}
        return {"path": paths[row], "label": int(predictions[row]), **numbers}

    nearest = torch_search(target.z[:SHOWN_QUERIES], target.z, min(k, SHOWN_NEIGHBORS, len(paths)))
    return Snapshot(
        classes=list(classes),
        source_z=source.z.half().cpu(),
        source_labels=source_labels,
        source_accuracy=100 * float((source.p.argmax(1).cpu() == source_labels).float().mean()),
        target_z=target.z[:TARGET_SAMPLE].half().cpu(),
        target_predictions=predictions[:TARGET_SAMPLE],
        class_counts=torch.bincount(predictions, minlength=target.p.shape[1]),
        neighborhoods=[[example(row) for row in rows] for rows in nearest.tolist()],
        uncertain=[example(row) for row in confidence.argsort()[:SHOWN_UNCERTAIN].tolist()],
    )
