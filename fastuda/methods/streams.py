"""The streams that most methods use, and what the network makes of them."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from fastuda.data.index import Integers
from fastuda.loaders.streams import Dataset, Stream
from fastuda.models.network import View

SOURCE = Stream("source", "source", key=2)
WEAK = Stream("weak", "target", key=3)
STRONG = Stream("strong", "target", strong=True, key=4)
LABELLED = Stream("labelled", "labelled", key=5)  # the target images whose labels the user has handed over


def datasets(source: Integers, target: Integers, source_labels: Integers | None = None) -> dict[str, Dataset]:
    """The data sets of those streams, from their rows."""
    return {SOURCE.data: Dataset(source, source_labels), WEAK.data: Dataset(target)}


class Views(IntEnum):
    """How many of those three streams a term needs."""

    SOURCE = 1
    WEAK_TARGET = 2
    STRONG_TARGET = 3

    @property
    def streams(self) -> tuple[Stream, ...]:
        return (SOURCE, WEAK, STRONG)[:self]


@dataclass(frozen=True)
class Outputs:
    """The global batch of each of an update's streams, by name. A stream of target images has no `labels`."""

    views: dict[str, View]
    index: dict[str, Tensor]  # each image's position in its data set
    labels: dict[str, Tensor]
    progress: Tensor  # from 0 to 1 over the run

    @property
    def source(self) -> View:
        return self.views[SOURCE.name]

    @property
    def weak(self) -> View:
        return self.views[WEAK.name]

    @property
    def strong(self) -> View:
        return self.views[STRONG.name]

    @property
    def source_labels(self) -> Tensor:
        return self.labels[SOURCE.name]

    @property
    def source_index(self) -> Tensor:
        return self.index[SOURCE.name]

    @property
    def target_index(self) -> Tensor:
        return self.index[WEAK.name]
