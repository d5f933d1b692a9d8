"""A graph of nearest neighbours, over which values are made to agree: NCL's idea, without training."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fastuda.memory.search import Search

# A stored model's predictions depend on these two.
NEIGHBOURS = 5
FALL_OFF = 3  # steep, so that a class of three images is not swallowed by a large neighbour

MIN_DISTANCE = 1e-3  # duplicates are at 0, give or take rounding
SMOOTHING_STEPS = 8
QUERIES_AT_ONCE = 1024


def reach_of(distances: Tensor) -> Tensor:
    """The local scale: how far the second neighbour is. `distances` are sorted, and start with the image's own."""
    return distances[:, min(2, distances.shape[1] - 1)].clamp_min(MIN_DISTANCE)


def edge_weights(distances: Tensor, their_reach: Tensor) -> Tensor:
    scale = (reach_of(distances)[:, None] * their_reach).sqrt()
    return (scale / distances.clamp_min(MIN_DISTANCE)).clamp_max(1) ** FALL_OFF


@dataclass(frozen=True)
class Graph:
    """Image i's edges lead to `ends[starts[i]:starts[i + 1]]`."""

    starts: Tensor
    ends: Tensor
    weights: Tensor
    reach: Tensor

    @classmethod
    def of(cls, units: Tensor, search: Search) -> "Graph":
        rows, count = torch.arange(len(units))[:, None], min(NEIGHBOURS + 1, len(units))
        found = search(units, units, count)
        distances = 1 - torch.stack([(units[column] * units).sum(1) for column in found.T], 1)
        reach = reach_of(distances)
        # Half for each direction, so that mutual neighbours count twice as much as the others.
        weights = edge_weights(distances, reach[found]) * (found != rows) / 2
        tails, heads = rows.expand_as(found).flatten(), found.flatten()
        origins, order = torch.cat([tails, heads]).sort(stable=True)
        starts = torch.searchsorted(origins, rows[:, 0])
        return cls(starts, torch.cat([heads, tails])[order], weights.flatten().repeat(2)[order], reach)

    def smooth(self, values: Tensor, own_weight: Tensor | float = 1.0) -> Tensor:
        """Each row becomes the weighted mean of its own value and its neighbours' smoothed ones."""
        own, total = own_weight * values, own_weight + self._neighbour_sum(values.new_ones(len(values), 1))
        for _ in range(SMOOTHING_STEPS):
            values = self._neighbour_sum(values).add_(own).div_(total)
        return values

    def _neighbour_sum(self, values: Tensor) -> Tensor:
        return embedding_bag(self.ends, values, self.starts, mode="sum", per_sample_weights=self.weights)


def in_portions(search: Search, device: torch.device) -> Search:
    """`search` on `device`, for tensors on the host, in bounded memory."""

    def searched(queries: Tensor, bank: Tensor, k: int) -> Tensor:
        bank = bank.to(device)
        return torch.cat([search(part.to(device), bank, k).cpu() for part in queries.split(QUERIES_AT_ONCE)])

    return searched
