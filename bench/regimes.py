"""The uneven-target benchmark's tasks: pairs of domains, and regimes that thin the target's classes or hide some."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastuda.data.index import UNLABELLED, Integers

REGIMES = ("even", "tail 10", "tail 50", "absent", "dominant", "two", "two at 10 to 1", "open")
# This split was fixed before any tuning.
PAIRS = {
    "tuning": [
        ("office31/amazon", "office31/webcam"),
        ("office31/webcam", "office31/amazon"),
        ("office31/dslr", "office31/webcam"),
        ("office31/webcam", "office31/dslr"),
        ("pacs/art", "pacs/sketch"),
        ("waste/studio", "waste/web"),
    ],
    "set aside": [
        ("office31/amazon", "office31/dslr"),
        ("office31/dslr", "office31/amazon"),
        ("pacs/sketch", "pacs/art"),
        ("waste/web", "waste/studio"),
    ],
}
STRANGERS = {"waste/web": "waste/web_other"}  # photographs of classes that no source has
DRAWS = 4  # of each regime's random classes
DOMINANT_SHARE = 0.7


@dataclass(frozen=True)
class Selection:
    """Rows of each domain, and their labels. A target image of a class that the source lacks is UNLABELLED."""

    source_rows: Integers
    source_labels: Integers
    target_rows: Integers
    target_labels: Integers


@dataclass(frozen=True)
class Task:
    source: str
    target: str
    regime: str
    draw: int = 0

    @property
    def strangers(self) -> str | None:
        """Where real strangers exist, the first open task adds them to the target, and hides no class."""
        return STRANGERS.get(self.target) if self.regime == "open" and self.draw == 0 else None

    def generator(self) -> np.random.Generator:
        name = f"{self.source} {self.target} {self.regime} {self.draw}".replace("/", "-")
        return np.random.default_rng(zlib.crc32(name.encode()))

    def select(self, source_labels: Integers, target_labels: Integers) -> Selection:
        random = self.generator()
        order = random.permutation(source_labels.max() + 1)
        known = np.sort(order[: self._known_classes(len(order))])
        quotas = _quotas(self.regime, np.bincount(target_labels)[order])
        members = (random.permutation(np.flatnonzero(target_labels == label)) for label in order)
        rows = np.sort(np.concatenate([each[:quota] for each, quota in zip(members, quotas, strict=True)]))
        renumbered = np.full(len(order), UNLABELLED)
        renumbered[known] = np.arange(len(known))
        kept = np.flatnonzero(np.isin(source_labels, known))
        return Selection(kept, renumbered[source_labels[kept]], rows, renumbered[target_labels[rows]])

    def _known_classes(self, classes: int) -> int:
        if self.regime.startswith("two"):
            return 2
        return classes - round(classes / 4) if self.regime == "open" and not self.strangers else classes


def tasks(part: str, draws: int = DRAWS) -> Iterator[Task]:
    for source, target in PAIRS[part]:
        for regime in REGIMES:
            yield from (Task(source, target, regime, draw) for draw in range(1 if regime == "even" else draws))


def _quotas(regime: str, sizes: Integers) -> Integers:
    """How many images the target keeps of each class. The classes come in their random order."""
    rank = np.arange(len(sizes))
    if regime == "dominant":
        # A small dominant class leaves less than an image for each other class, so the last ones get none.
        each, extra = divmod(round(sizes[0] * (1 - DOMINANT_SHARE) / DOMINANT_SHARE), len(sizes) - 1)
        return np.where(rank == 0, sizes, np.minimum(sizes, each + (rank <= extra)))
    kept = {
        "tail 10": np.geomspace(1, 1 / 10, len(sizes)),
        "tail 50": np.geomspace(1, 1 / 50, len(sizes)),
        "absent": rank < max(2, round(len(sizes) / 3)),
        "two": rank < 2,
        "two at 10 to 1": (rank == 0) + (rank == 1) / 10,
    }.get(regime, np.ones(len(sizes)))
    return np.where(kept > 0, np.maximum(1, np.rint(kept * sizes)), 0).astype(np.int64)
