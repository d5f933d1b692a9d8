"""An answer to "did it work?" that needs no target labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastuda.methods.fitting.neighbours import examine
from fastuda.models.fitted_heads import NeighbourHead

GOOD, FAIR = 85, 65  # estimated accuracies


class Opinion(NamedTuple):
    """What the head of `auto` makes of some target images, and of a model's labels for them."""

    points: Tensor
    trust: Tensor  # lowest for images of no known class
    chances: Tensor  # that each label is right
    shares: Tensor  # of the classes


@torch.no_grad()
def opinion_of(judge: NeighbourHead, features: Tensor, p: Tensor | None = None) -> Opinion:
    """`p` has the predictions of the model that is judged, by default the judge's own."""
    evidence = examine(judge, features)
    labels = (evidence.votes if p is None else p[: len(features)]).argmax(1, keepdim=True).to(features.device)
    trust = judge.trust_in(evidence)
    chances = judge.probabilities(evidence.votes.gather(1, labels), trust)
    return Opinion(*(each.cpu() for each in (evidence.points, trust[:, 0], chances[:, 0], evidence.votes.mean(0))))


def estimates(
    opinion: Opinion, classes: Sequence[str], collapse: str | None = None, ceiling: float = 1
) -> dict[str, Any]:
    accuracy, shares = 100 * min(float(opinion.chances.mean()), ceiling), opinion.shares.double()
    return {
        "estimated_accuracy": accuracy,
        "class_shares": dict(zip(classes, (shares / shares.sum()).tolist(), strict=True)),
        "verdict": _verdict(accuracy, len(classes), collapse),
    }


def _verdict(accuracy: float, classes: int, collapse: str | None) -> str:
    if collapse:
        return "The run shows signs of a collapse, so do not rely on it until you have checked its labels by eye."
    start = f"About {accuracy:.0f}% of the target's labels are probably right"
    # With few classes, a guess alone gets far.
    if accuracy < max(FAIR, (100 + 100 / classes) / 2):
        return f"{start}, which is too few to rely on; label the images that `fastuda suggest` names, and train again."
    if accuracy < GOOD:
        return f"{start}, so use the model with care, and check the labels that have a low confidence."
    return f"{start}, so the model looks fit for use once you have checked a few labels by eye."
