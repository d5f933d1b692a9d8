"""Scores of a model that need no target labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.kernels.limits import TINY
from fastuda.losses.plain import entropy, information, nuclear_norm
from fastuda.methods.survey import Embeddings

# Each score, and whether higher is better.
SCORES = {"information": True, "nuclear_norm": True, "neighborhood_density": True, "dev": False}
DEFAULT_SCORE = "nuclear_norm"  # its picks fell least below the best run; see docs/accuracy.md
SAMPLE = 4096


def neighborhood_density(p: Tensor, temperature: float = 0.05) -> float:
    if len(p) < 2:
        return 0.0
    unit = normalize(p, dim=1)
    similarity = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    return float(entropy(similarity.softmax(1)).mean())


def density_ratio(source_z: Tensor, target_z: Tensor, at: Tensor) -> Tensor:
    """Target density over source density, from a logistic domain classifier that weighs both domains equally."""
    from sklearn.linear_model import LogisticRegression

    sizes = [len(source_z), len(target_z)]
    z, weights = torch.cat([source_z.double(), target_z.double()]).numpy(), np.repeat(np.divide(1, sizes), sizes)
    classifier = LogisticRegression(C=500, max_iter=1000).fit(z, np.repeat([0, 1], sizes), weights)
    return torch.from_numpy(classifier.decision_function(at.double().numpy())).exp()


def dev_risk(losses: Tensor, ratios: Tensor) -> float:
    """The importance-weighted loss, with the ratios as a control variate."""
    weighted = ratios * losses
    covariance = torch.stack([weighted, ratios]).cov()
    eta = -covariance[0, 1] / covariance[1, 1].clamp_min(TINY)
    return float(weighted.mean() + eta * (ratios.mean() - 1))


def label_free_scores(
    target: Embeddings, source_z: Tensor, held_out: Embeddings, held_out_labels: Tensor
) -> dict[str, float | None]:
    sample = target.p[:SAMPLE].cpu()
    dev = None
    if len(held_out_labels) > 1:
        losses = -held_out.p.cpu().gather(1, held_out_labels[:, None])[:, 0].clamp_min(TINY).log()
        dev = dev_risk(losses.double(), density_ratio(source_z, target.z[:SAMPLE].cpu(), held_out.z.cpu()))
    return {
        "information": float(information(target.p)),
        "nuclear_norm": float(nuclear_norm(sample)),
        "neighborhood_density": neighborhood_density(sample),
        "dev": dev,
    }
