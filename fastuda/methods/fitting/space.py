"""The small space in which the head of `auto` works: the principal components of both domains."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastuda.methods.fitting.probe import centre_and_spread
from fastuda.models.fitted_heads import NeighbourHead, on_sphere

SAMPLE = 4096  # rows of each domain; enough to find that many directions
SPARE_DIRECTIONS = 32  # a randomised decomposition gets its last few directions wrong


def fit_space(head: NeighbourHead, source: Tensor, target: Tensor) -> None:
    """The source's points get a mean of 0, and a mean squared length near 1."""
    source, target = (rows[:: 1 + len(rows) // SAMPLE] for rows in (source, target))
    head.rooted.fill_(float(min(source.min(), target.min()) >= 0))
    source, target = on_sphere(source, head.rooted), on_sphere(target, head.rooted)
    centre, spread = centre_and_spread(source)
    # Each domain has the same say, whatever its size.
    rows = torch.cat([(each - centre) / len(each) ** 0.5 for each in (source, target)])
    directions = _principal_directions(rows, len(head.space.bias)) / spread
    head.space.set(directions, -centre @ directions)


def _principal_directions(rows: Tensor, count: int) -> Tensor:
    """With too few rows, the last ones are zero."""
    shape = len(rows), min(count + SPARE_DIRECTIONS, *rows.shape)
    basis = torch.linalg.qr(rows.T @ torch.randn(shape, generator=torch.Generator().manual_seed(0))).Q
    basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    reduced = (rows @ basis).double()
    found = basis @ torch.linalg.eigh(reduced.T @ reduced).eigenvectors[:, -count:].float()
    return pad(found, (0, count - found.shape[1]))
