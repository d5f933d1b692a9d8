"""Class centres of unit vectors, compared by cosine."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

CELLS = 2**24  # of images by classes, at a time


class Nearest(NamedTuple):
    cosines: Tensor
    indices: Tensor


def centres_of(z: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The sum of each class's rows. By products, since `index_add` on a GPU rounds differently on each process."""
    rows = max(CELLS // classes, 1)
    parts = zip(z.split(rows), labels.split(rows), strict=True)
    return sum((one_hot(each, classes).to(z).T @ part for part, each in parts), z.new_zeros(classes, z.shape[1]))


def nearest_centres(z: Tensor, centres: Tensor) -> Nearest:
    """A centre of all zeros belongs to an empty class, and is never the nearest."""
    unit, empty = normalize(centres, dim=1), ~centres.any(1)
    found = [(part @ unit.T).masked_fill(empty, -torch.inf).max(1) for part in z.split(max(CELLS // len(unit), 1))]
    return Nearest(*map(torch.cat, zip(*found, strict=True)))
