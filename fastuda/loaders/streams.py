"""Streams: named sequences of batches, and the plan of each step that follows from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

import numpy as np

from fastuda.data.index import Integers
from fastuda.loaders.plan import AugmentConfig, Plan, join, random_view
from fastuda.loaders.samplers import Sampler, even_pool, shuffled
from fastuda.models.network import Network
from fastuda.models.preprocessing import Size


class Dataset(NamedTuple):
    """Rows of the image store. Only a data set that may be trained on with its labels has any.

    Where it joins several, `origins` tells them apart, and each is drawn equally often.
    """

    rows: Integers
    labels: Integers | None = None
    origins: Integers | None = None

    def sampler(self) -> Sampler:
        return shuffled(np.arange(len(self.rows)) if self.origins is None else even_pool(self.origins))


@dataclass(frozen=True)
class Stream:
    """Streams that have the same `data` and `sampler` show the same images, each in a view of its own."""

    name: str
    data: str
    strong: bool = False
    gradient: bool = True  # into the backbone
    # Called after each refresh, so it may follow what that found. By default, shuffled passes over the data set.
    sampler: Callable[[], Sampler] | None = None
    # A fixed network to go through, in place of the one that is trained.
    network: Network | None = None
    key: int | None = None  # seeds the views; by default it follows from the name


class Draw(NamedTuple):
    """Each stream's global batch, as positions in its data set, and this process's share of the views."""

    positions: dict[str, Integers]
    plan: Plan


class Planner(NamedTuple):
    datasets: Mapping[str, Dataset]
    batch_size: int
    image_size: Size
    augment: AugmentConfig
    seed: int
    rank: int = 0
    processes: int = 1

    def over(self, streams: Sequence[Stream]) -> Callable[[int], Draw]:
        """What each step draws, with the samplers as they are now. Strong streams must come last."""
        share = self.batch_size // self.processes
        part = slice(self.rank * share, (self.rank + 1) * share)
        samplings = list(dict.fromkeys((stream.data, stream.sampler) for stream in streams))
        samplers = [make() if make else self.datasets[data].sampler() for data, make in samplings]
        keys = [(self.seed, list(self.datasets).index(data)) for data, _ in samplings]
        sampled_by = [samplings.index((stream.data, stream.sampler)) for stream in streams]
        owners = (share * np.array(sampled_by)[:, None] + np.arange(share)).ravel()

        def draw(step: int) -> Draw:
            positions = [sample(key, step, self.batch_size) for sample, key in zip(samplers, keys, strict=True)]
            rows = [self.datasets[data].rows[each] for (data, _), each in zip(samplings, positions, strict=True)]
            views = (
                random_view(rows[number], self.image_size, self.augment, stream.strong, self._key(stream, step), part)
                for stream, number in zip(streams, sampled_by, strict=True)
            )
            plan = join(*views)._replace(rows=np.concatenate([each[part] for each in rows]), owners=owners)
            return Draw({each.name: positions[number] for each, number in zip(streams, sampled_by, strict=True)}, plan)

        return draw

    def _key(self, stream: Stream, step: int) -> tuple[int, int, int]:
        return self.seed, crc32(stream.name.encode()) if stream.key is None else stream.key, step
