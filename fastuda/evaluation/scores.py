"""Scores of a model that need no target labels."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from fastuda.kernels.limits import TINY
from fastuda.losses.plain import entropy, information, nuclear_norm
from fastuda.methods.term import Embeddings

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


@torch.enable_grad()
def density_ratio(source_z: Tensor, target_z: Tensor, at: Tensor) -> Tensor:
    """Target density over source density, from a logistic domain classifier that weighs both domains equally."""
    weights = torch.zeros(source_z.shape[1] + 1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def logits(z: Tensor) -> Tensor:
        return z.double() @ weights[1:] + weights[0]

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = 1e-3 * weights[1:].square().sum()
        for label, z in enumerate((source_z, target_z)):
            value = value + binary_cross_entropy_with_logits(logits(z), torch.full((len(z),), label).double())
        value.backward()
        return value

    optimizer.step(loss)
    return logits(at).detach().exp()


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
