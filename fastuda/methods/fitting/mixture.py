"""Moves the source's boundaries onto the target's own clusters, under class shares that it estimates as it goes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from fastuda.methods.fitting.examples import Examples
from fastuda.models.fitted_heads import PRIOR_WEIGHT, sharpen

ROUNDS = 5  # more change nothing
SHRINKAGE = 0.5  # towards a sphere: there are often fewer images than dimensions
LEAST_SCATTER = 0.1  # within classes, where the whole source has 1; one image a class would otherwise claim 0
BALANCING_STEPS = 6
TINY = 1e-6
LEAST_KEPT = 0.5  # of the labels that it started from; a solution that overturns most has fed on its own errors

# These were fitted together on the benchmark's tuning tasks: one set, for all data sets and backbones.
SOURCE_MEAN_IMAGES = 0.5  # the source's mean of a class counts as this many target images
CLUSTER_WEIGHT = 0.5
CLUSTER_DECAY = 3.15  # free means cut a large class up, so their say falls with unevenness
USUAL_SEPARATION, SEPARATION_POWER = 50, -0.3  # far-apart means would drown the other terms
COHESION_WEIGHT = 3.25
ALIGNMENT_WEIGHT = 8.5
RESEMBLANCE_WEIGHT = 0.25
CUT_WEIGHT = 0.3
EVEN_LIMIT, EVEN_STEEPNESS = 0.29, 13.4  # at this unevenness, the even prior has half its strength

# These come from the tuning pairs with small backbones at 112 px, and from their targets turned into outlines.
REMOTE = 0.5  # a squared distance, where the whole source has 1
SWALLOWED_BELOW = (0.7, 0.4)  # of the labels that are kept from each start
BLAMED_ON_SHIFT = 0.55  # of a class's mean logit


class _Solution(NamedTuple):
    merit: float
    kept: float  # the share of the labels that it started from
    weight: Tensor
    bias: Tensor


def fit_correction(
    target: Tensor,
    prior_logits: Tensor,
    smooth: Callable[[Tensor], Tensor],
    source: Examples | None,
    probe: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The weight and the bias of what is to be added to the prior's logits. Both domains are given as points."""
    classes, prior_logits = prior_logits.shape[1], PRIOR_WEIGHT * prior_logits
    members = sharpen(smooth(prior_logits.softmax(1)))
    scatter = _scatter(target, members / len(target))
    if source:
        shares = one_hot(source.labels, classes) * source.class_shares()[:, None]
        scatter, first_means = (scatter + _scatter(source.features, shares / classes)) / 2, shares.T @ source.features
    else:
        first_means = members.T @ target / (members.sum(0)[:, None] + SOURCE_MEAN_IMAGES)
    whitening = _whitening(scatter)
    resemblance, anchors = probe(first_means), first_means @ whitening  # how much each class looks like each other one
    separation = max(float(anchors.var(0, correction=0).sum()) / USUAL_SEPARATION, 0.01)

    def settle(start: Tensor) -> _Solution:
        members = sharpen(smooth(start.softmax(1)))
        for _ in range(ROUNDS):
            counts, sums = members.sum(0), members.T @ target @ whitening
            shares, cohesion, alignment = (
                counts / len(target),
                _cohesion(members, smooth),
                _alignment(sums, counts, anchors),
            )
            uneven, means = (
                unevenness(shares),
                (sums + SOURCE_MEAN_IMAGES * anchors) / (counts[:, None] + SOURCE_MEAN_IMAGES),
            )
            clusters = CLUSTER_WEIGHT * math.exp(-CLUSTER_DECAY * uneven) * separation**SEPARATION_POWER
            weight = clusters * whitening @ means.T
            bias = COHESION_WEIGHT * cohesion - clusters * means.square().sum(1) / 2
            if source:
                bias += ALIGNMENT_WEIGHT * alignment + RESEMBLANCE_WEIGHT * uneven * shares @ resemblance
            logits = prior_logits + torch.addmm(bias, target, weight)
            balance = _balance(logits, 1 / (1 + math.exp(EVEN_STEEPNESS * (uneven - EVEN_LIMIT))))
            members = sharpen(smooth((logits + balance).softmax(1)))
        kept = float((members.argmax(1) == start.argmax(1)).float().mean())
        cut = (1 - shares @ cohesion) / (1.01 - shares @ shares)  # as a part of what chance would cut
        return _Solution(float(shares @ alignment - CUT_WEIGHT * cut), kept, weight, bias + balance)

    # A class may be predicted often because it is common, or because the shift favours it. Each start assumes one.
    starts = [prior_logits, prior_logits - prior_logits.mean(0)][: 2 if source else 1]
    solutions, no_weight = list(map(settle, starts)), torch.zeros_like(anchors.T)
    swallowed = source and all(each.kept < least for each, least in zip(solutions, SWALLOWED_BELOW, strict=True))
    if swallowed and _common_offset(target - members @ first_means) > REMOTE:
        # This far from the source, a class that swallows the rest is more often favoured by the shift than common.
        return no_weight, -BLAMED_ON_SHIFT * prior_logits.mean(0)
    best = max((each for each in solutions if each.kept >= LEAST_KEPT), key=lambda each: each.merit, default=None)
    return (best.weight, best.bias) if best else (no_weight, torch.zeros(classes))


def unevenness(shares: Tensor) -> float:
    """0 for equal shares, and 1 where one class has everything."""
    divergence = float(torch.xlogy(shares, shares * len(shares)).sum()) / math.log(len(shares))
    return math.sqrt(max(divergence, 0))


def _common_offset(residuals: Tensor) -> float:
    """The squared length of their mean. Only products of different rows count, so a few images' noise adds nothing."""
    pairs = max(len(residuals) * (len(residuals) - 1), 1)
    return float(residuals.sum(0).square().sum() - residuals.square().sum()) / pairs


def _cohesion(members: Tensor, smooth: Callable[[Tensor], Tensor]) -> Tensor:
    """How much of each class stays in it when smoothed. A slice of another class's cluster leaks away."""
    return ((members * smooth(members)).sum(0) + 0.5) / (members.sum(0) + 1)


def _alignment(sums: Tensor, counts: Tensor, anchors: Tensor) -> Tensor:
    """Whether each class lies in the same direction from the rest as in the source. A common offset cancels."""
    images = counts.sum()
    found = sums / (counts[:, None] + 1e-3) - sums.sum(0) / images
    return cosine_similarity(found, anchors - counts @ anchors / images, dim=1, eps=1e-3)


def _balance(logits: Tensor, strength: float) -> Tensor:
    """The bias of Sinkhorn's iteration with a soft marginal: strength 1 makes shares equal, and 0 leaves them."""
    bias = logits.new_zeros(logits.shape[1])
    for _ in range(BALANCING_STEPS):
        bias = strength * (bias - ((logits + bias).softmax(1).mean(0) * len(bias) + TINY).log())
    return bias


def _scatter(points: Tensor, weights: Tensor) -> Tensor:
    """The covariance within classes, for weights of images x classes that sum to 1."""
    sums = weights.T @ points
    return (points * weights.sum(1, keepdim=True)).T @ points - sums.T @ (sums / (weights.sum(0)[:, None] + TINY))


def _whitening(scatter: Tensor) -> Tensor:
    variances, axes = (each.float() for each in torch.linalg.eigh(scatter.double()))
    sphere = variances.sum().clamp_min(LEAST_SCATTER) / len(variances)
    return axes * ((1 - SHRINKAGE) * variances.clamp_min(0) + SHRINKAGE * sphere).rsqrt()
