"""The source defines the classes; other data sets are matched to them by name."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fastuda.console import say, warn
from fastuda.data.index import MAX_CLASSES, UNLABELLED, Index, Integers
from fastuda.errors import FastudaError, some


def match_key(name: str) -> str:
    """`Alarm_Clock` matches `alarm clock`, and `007` matches `7`."""
    key = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", name).strip(" .").casefold())
    return (key.lstrip("0") or "0") if key.isdecimal() else key


@dataclass(frozen=True)
class Truth:
    """Labels for evaluation. `names` starts with the source's classes; any after those are unknown to the model."""

    labels: Integers
    names: tuple[str, ...]


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    numbers: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_source(cls, source: Index) -> "Classes":
        if not source.classes:
            raise FastudaError(
                f"The source {source.origin} has no labels. Give one folder a class, a `path label` list, "
                "or a CSV with the columns path and label."
            )
        loose = np.flatnonzero(source.labels == UNLABELLED)
        if len(loose):
            listed = some((source.paths[row] for row in loose), len(loose))
            raise FastudaError(f"In the source {source.origin}, these images have no class: {listed}.")
        if not 2 <= len(source.classes) <= MAX_CLASSES:
            count = len(source.classes)
            raise FastudaError(f"The source {source.origin} has {count:,} class(es); it needs 2 to {MAX_CLASSES:,}.")
        return cls(source.classes, source.numbers)

    def match(self, data: Index, advice: str = "") -> Truth | None:
        """The labels of `data` in the source's numbering, or None if it has no labels."""
        if not data.classes:
            return None
        places = self._places(data)
        if not places:
            if not data.surely_labelled:
                say(f"No subfolder of {data.origin} is named after a source class, so its images count as unlabelled.")
                return None
            raise FastudaError(
                f"{data.origin} has no class in common with the source: it has {some(data.classes, len(data.classes))}"
                f"; the source has {some(self.names, len(self.names))}. {advice}".rstrip()
            )
        extra = [name for name in data.classes if name not in places]
        if extra:
            listed = some(extra, len(extra), limit=10)
            warn(f"{data.origin} has classes that the source lacks, which count as errors: {listed}.")
        places |= {name: len(self.names) + place for place, name in enumerate(extra)}
        table = np.array([*(places[name] for name in data.classes), UNLABELLED])
        return Truth(table[data.labels], (*self.names, *extra))

    def _places(self, data: Index) -> dict[str, int]:
        exact = {name: place for place, name in enumerate(self.names)}
        if self.numbers and data.numbers and (_bare(self.numbers) or _bare(data.numbers)):
            by_number = {number: exact[name] for name, number in self.numbers.items()}
            return {name: by_number[number] for name, number in data.numbers.items() if number in by_number}

        keys = Counter(map(match_key, self.names))
        loose = {key: place for name, place in exact.items() if keys[key := match_key(name)] == 1}
        found = {name: exact.get(name, loose.get(match_key(name))) for name in data.classes}
        places = {name: place for name, place in found.items() if place is not None}
        for name, number in data.numbers.items():
            ours = self.numbers.get(self.names[places[name]], number) if name in places else number
            if ours != number:
                warn(
                    f"{data.origin} and the source disagree in their numbering: {name!r} is {number} there and {ours} "
                    "in the source. The numbers are set aside, and classes are matched by folder name."
                )
                break
        return places


def _bare(numbers: dict[str, int]) -> bool:
    """Whether the classes have numbers and no other names."""
    return all(name == str(number) for name, number in numbers.items())
