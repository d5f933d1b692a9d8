"""Scores of a model that need no target labels."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.losses.plain import entropy, information, nuclear_norm

# What a sweep can pick by. Higher is better.
SCORES = ("estimated_accuracy", "information", "nuclear_norm", "neighborhood_density")
DEFAULT_SCORE = "estimated_accuracy"  # its picks fell least below the best run; see docs/accuracy.md
SAMPLE = 4096


def neighborhood_density(p: Tensor, temperature: float = 0.05) -> float:
    if len(p) < 2:
        return 0.0
    unit = normalize(p, dim=1)
    similarity = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    return float(entropy(similarity.softmax(1)).mean())


def label_free_scores(p: Tensor) -> dict[str, float]:
    sample = p[:SAMPLE].cpu()
    return {
        "information": float(information(p)),
        "nuclear_norm": float(nuclear_norm(sample)),
        "neighborhood_density": neighborhood_density(sample),
    }
