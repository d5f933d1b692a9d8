"""Which images a step draws: a pure function of the seed and the step."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fastuda.data.index import Integers

DRAWS_AN_IMAGE = 4

Key = tuple[int, ...]
# From a key of the seed and the data set, the step and the batch size, to positions in that data set.
Sampler = Callable[[Key, int, int], Integers]


@lru_cache(maxsize=8)
def _epoch_order(count: int, key: Key) -> Integers:
    return np.random.default_rng(key).permutation(count)


def shuffled(pool: Integers) -> Sampler:
    """An endless run of shuffled passes over `pool`, in which a position may stand several times."""

    def sample(key: Key, step: int, batch: int) -> Integers:
        epochs, places = np.divmod(np.arange(step * batch, (step + 1) * batch), len(pool))
        each = range(int(epochs[0]), int(epochs[-1]) + 1)
        return pool[np.concatenate([_epoch_order(len(pool), (*key, epoch))[places[epochs == epoch]] for epoch in each])]

    return sample


def even_pool(groups: Integers) -> Integers:
    """Positions, repeated so that each group has an equal share."""
    ends, draws = np.cumsum(1 / np.bincount(groups)[groups]), DRAWS_AN_IMAGE * len(groups)
    return np.searchsorted(ends, (np.arange(draws) + 0.5) * ends[-1] / draws)


def by_class(labels: Integers, classes: Integers, per_class: int) -> Sampler:
    """About `per_class` images from each of a few of `classes`. All data sets get the same classes at a step."""
    order = np.argsort(labels, kind="stable")
    starts, stops = (np.searchsorted(labels[order], classes, side) for side in ("left", "right"))

    def sample(key: Key, step: int, batch: int) -> Integers:
        count = min(max(batch // per_class, 2), len(classes))
        chosen = np.random.default_rng((key[0], step, count)).choice(len(classes), count, replace=False)
        random = np.random.default_rng((*key, step, count))
        places = [
            starts[each] + random.choice(stops[each] - starts[each], size, replace=size > stops[each] - starts[each])
            for each, size in zip(chosen, np.bincount(np.arange(batch) % count), strict=True)
        ]
        return order[np.concatenate(places)]

    return sample
