"""Labelled features, and how much each counts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastuda.data.index import Integers

# In the probe, a labelled target image counts this much beside all the source images of its class together.
TARGET_LABEL_WEIGHT = 0.1


class Examples(NamedTuple):
    """`weights` are relative, within a class."""

    features: Tensor
    labels: Tensor
    weights: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, origins: Tensor | None = None) -> "Examples":
        """Each of the sources that `origins` tells apart has the same say in a class, whatever its size."""
        groups = labels if origins is None else labels + origins * (labels.max() + 1)
        return cls(features, labels, 1 / groups.bincount()[groups])

    def taking(self, rows: Tensor) -> "Examples":
        return Examples(*(each[rows] for each in self))

    def class_shares(self) -> Tensor:
        """The weights, scaled to sum to 1 in each class."""
        return self.weights / self.labels.bincount(self.weights).float()[self.labels]

    def joined_by(self, given: "Examples | None") -> "Examples":
        """With labelled target images."""
        if given is None:
            return self
        weights = torch.cat([self.class_shares(), torch.full_like(given.weights, TARGET_LABEL_WEIGHT)])
        return Examples(torch.cat([self.features, given.features]), torch.cat([self.labels, given.labels]), weights)


def places_in_group(groups: Integers) -> Integers:
    """How many rows of its group come before each row."""
    order = np.argsort(groups, kind="stable")
    return (np.arange(len(groups)) - np.searchsorted(groups[order], groups[order]))[np.argsort(order)]


def even_sample(labels: Integers, most: int, origins: Integers | None = None) -> Integers:
    """The first rows of each class in each source, taken in turns. Every one keeps a row, even past `most`."""
    places = places_in_group(labels if origins is None else labels + origins * (labels.max() + 1))
    return np.sort(np.argsort(places, kind="stable")[: max(most, np.count_nonzero(places == 0))])
