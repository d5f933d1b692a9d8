"""The fused losses in plain PyTorch, and the pieces that other terms share."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.kernels import shards
from fastuda.kernels.limits import MIN_NORM, TINY
from fastuda.runtime.devices import autocast

ROWS_IN_CACHE = 12_288  # a CPU takes a bank in parts of this many rows, whose scores stay in its cache


def _widen(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float32)) if isinstance(value, Tensor) else value


def full_precision[**Arguments](loss: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Run a loss in at least fp32, whatever autocast says."""
    untyped: Callable[..., Tensor] = loss

    @wraps(loss)
    def run(*args: Any, **kwargs: Any) -> Tensor:
        with autocast(args[0].device, torch.float32):
            return untyped(*map(_widen, args), **kwargs)

    return run


def entropy(p: Tensor) -> Tensor:
    """Along the last axis, in nats. Value and gradient stay finite where p is 0."""
    return -(p * p.clamp_min(TINY).log()).sum(-1)


def certainty_weights(p: Tensor) -> Tensor:
    return 1 + torch.exp(-entropy(p.detach()))


def neighbor_weights(p: Tensor) -> Tensor:
    return 1 - entropy(p) / math.log(p.shape[-1])


def _unit_columns(x: Tensor) -> Tensor:
    squares = x.square().sum(0)
    absent = squares <= TINY
    return x * (~absent / squares.masked_fill(absent, 1).sqrt())


@full_precision
def cross_correlation(a: Tensor, b: Tensor) -> Tensor:
    classes = a.shape[1]
    error = _unit_columns(a).T @ _unit_columns(b) - torch.eye(classes, dtype=a.dtype, device=a.device)
    return error.square().sum() / classes


def _unit_exponentials(log_p: Tensor) -> Tensor:
    # Shifted so that each column's largest entry is 1: entries near 1/N then need no epsilon.
    shifted = (log_p - log_p.detach().amax(0)).exp()
    return shifted * shifted.square().sum(0).rsqrt()


@full_precision
def instance_correlation(
    z_strong: Tensor,
    z_neighbors: Tensor,
    source_bank: Tensor,
    temperature: float,
    off_diagonal: float,
    sharded: bool = False,
) -> Tensor:
    count = len(source_bank)
    per_pair = off_diagonal / (count * (count - 1)) if count > 1 else 0.0
    rows, sides = source_bank, [z_strong, z_neighbors]
    if sharded:  # each exchange needs the one before, so their order is fixed
        rows, sides = shards.own_rows(rows), list(map(shards.common, sides))
    units = [normalize(z, dim=1, eps=MIN_NORM) for z in sides]
    parts = rows.split(ROWS_IN_CACHE) if rows.is_cpu and not torch.compiler.is_compiling() else [rows]
    scores = [_scores(units, part, temperature) for part in parts]
    # log_softmax would need the parts together, and in another layout.
    log_sums = [torch.stack([each.logsumexp(1) for each in side]).logsumexp(0) for side in zip(*scores, strict=True)]
    if sharded:
        log_sums = list(shards.common(shards.log_total(torch.stack(log_sums))))

    def sums(strong: Tensor, neighbors: Tensor) -> Tensor:
        """Both Gram matrices, then the diagonal's share of the loss."""
        a, d = _unit_exponentials(strong - log_sums[0][:, None]), _unit_exponentials(neighbors - log_sums[1][:, None])
        diagonal = (a * d).sum(0)
        own = ((1 - diagonal).square() / count - per_pair * diagonal.square()).sum(0, keepdim=True)
        return torch.cat([(a @ a.T).flatten(), (d @ d.T).flatten(), own])

    totals = torch.stack([sums(*part) for part in scores]).sum(0)
    totals = shards.total(totals) if sharded else totals
    grams = totals[:-1].view(2, -1)
    return totals[-1] + per_pair * (grams[0] * grams[1]).sum()


def _scores(units: list[Tensor], rows: Tensor, temperature: float) -> list[Tensor]:
    scale = 1 / (temperature * torch.linalg.vector_norm(rows, dim=1).clamp_min(MIN_NORM))
    # With the bank on the left, the product takes half as long on a CPU.
    return [(rows @ each.T).T * scale for each in units]


@full_precision
def mcc(logits: Tensor, temperature: float, weighted: bool) -> Tensor:
    p = (logits / temperature).softmax(1)
    mass = p * certainty_weights(p)[:, None] if weighted else p
    # Row k of the confusion matrix sums to column k of `mass`, so the matrix itself is never needed.
    return 1 - ((mass * p).sum(0) / mass.sum(0).clamp_min(TINY)).mean()


def below_mean(scores: Tensor) -> Tensor:
    """Which scores lie below their mean. Centred on the first, so that equal scores give none despite rounding."""
    centred = scores - scores[0]
    return centred < centred.mean()


def confusion(logits: Tensor, temperature: float) -> Tensor:
    """`1 - sum(p^2)` a row, from all classes but the likeliest, which keeps its digits for confident rows."""
    top, place = logits.detach().max(1, keepdim=True)
    others = ((logits.detach() - top) / temperature).exp().scatter(1, place, 0)
    rest = others.sum(1)
    return (rest * (2 + rest) - others.square().sum(1)) / (1 + rest).square()


@full_precision
def leco(weak_logits: Tensor, strong_logits: Tensor, temperature: float) -> Tensor:
    distance = (weak_logits.softmax(1) - strong_logits.softmax(1)).square().sum(1)
    return (below_mean(confusion(weak_logits, temperature)) * distance).mean()


def information(p: Tensor) -> Tensor:
    """`H(mean p) - mean H(p)`: high where predictions are both confident and varied."""
    return entropy(p.mean(0)) - entropy(p).mean()


def nuclear_norm(p: Tensor, fast: bool = False) -> Tensor:
    """The sum of the singular values over `min(B, K)`. The fast form takes the largest column norms in their place."""
    rank = min(p.shape)
    if fast:
        return p.square().sum(0).clamp_min(TINY).sqrt().topk(rank).values.mean()
    # The SVD raises on NaN; the second summand hands it on to the step's own check.
    return torch.linalg.svdvals(p.nan_to_num()).mean() + 0 * p.sum()


def gaussian_kernel(x: Tensor, scales: tuple[float, ...]) -> Tensor:
    """The sum of Gaussian kernels between all rows, with variances `scale` x the mean squared distance."""
    squares = x.square().sum(1)
    distances = (squares[:, None] + squares - 2 * x @ x.T).clamp_min(0)
    relative = distances / (2 * distances.detach().mean().clamp_min(MIN_NORM))
    return torch.stack([torch.exp(-relative / scale) for scale in scales]).sum(0)


def mean_discrepancy(kernel: Tensor) -> Tensor:
    """The squared MMD between the first and the second half of a kernel matrix's rows."""
    half = len(kernel) // 2
    return kernel[:half, :half].mean() + kernel[half:, half:].mean() - 2 * kernel[:half, half:].mean()
