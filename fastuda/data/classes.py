"""The source defines the classes; other data sets are matched to them by name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fastuda.data.index import MAX_CLASSES, UNLABELLED, Index, Integers
from fastuda.runtime.console import say, warn
from fastuda.runtime.errors import FastudaError, some, unknown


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
    """`numbers` and `folders` are those of the source's index."""

    names: tuple[str, ...]
    numbers: dict[str, int] = field(default_factory=dict)
    folders: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_source(cls, source: Index, fewest: int = 2) -> "Classes":
        if not source.classes:
            raise FastudaError(
                source.doubt
                or f"The source {source.origin} has no labels. Give one folder a class, a `path label` list, "
                "or a CSV with the columns path and label."
            )
        loose = np.flatnonzero(source.labels == UNLABELLED)
        if len(loose):
            listed = some((source.paths[row] for row in loose), len(loose))
            raise FastudaError(f"In the source {source.origin}, these images have no label: {listed}.")
        if not fewest <= len(source.classes) <= MAX_CLASSES:
            count = len(source.classes)
            raise FastudaError(f"The source {source.origin} has {count:,} class(es); it needs 2 to {MAX_CLASSES:,}.")
        _say_what_was_guessed(source)
        _warn_of_classes_a_level_down(source)
        return cls(source.classes, source.numbers, source.folders)

    def only(self, wanted: Sequence[str]) -> "Classes":
        found = _matched(wanted, {name: place for place, name in enumerate(self.names)})
        for name in (name for name in wanted if name not in found):
            raise unknown("class", name, self.names)
        names = tuple(self.names[place] for place in sorted(set(found.values())))
        if len(names) < 2:
            raise FastudaError("--target-classes needs two classes or more. With one, there is nothing to learn.")
        numbers = {name: number for name, number in self.numbers.items() if name in names}
        return Classes(names, numbers, {name: each for name, each in self.folders.items() if each in numbers.values()})

    def relabel(self, source: Index) -> Integers:
        """A source's labels among these classes, all of which it must have. Its other classes become UNLABELLED."""
        places = self.places(source)
        if missing := [name for place, name in enumerate(self.names) if place not in places.values()]:
            raise FastudaError(f"The source {source.origin} has no image of {some(missing, len(missing))}.")
        return np.array([places.get(name, UNLABELLED) for name in source.classes])[source.labels]

    def known_labels(self, data: Index) -> Integers:
        """The labels of data that is there to be trained on. Rows may be empty."""
        places = self.places(data)
        if data.doubt:
            raise FastudaError(data.doubt)
        for name in (name for name in data.classes if name not in places):
            raise FastudaError(
                f"{data.origin}: {unknown('class', name, self.names)} Leave the label of any other empty."
            )
        return np.array([*(places[name] for name in data.classes), UNLABELLED])[data.labels]

    def require(self, data: Index) -> Truth:
        """The labels of data that is there to be scored."""
        if data.doubt or (truth := self.match(data)) is None:
            raise FastudaError(data.doubt or f"{data.origin} has no labels to evaluate against.")
        return truth

    def match(self, data: Index, advice: str = "") -> Truth | None:
        """The labels of `data` in the source's numbering, or None if it has no labels."""
        if data.doubt:
            say(f"The images of {data.origin} count as unlabelled. {data.doubt}")
        if not data.classes:
            return None
        places = self.places(data)
        if not places:
            if not data.surely_labelled:
                what = f"value in the column {data.guessed_column}" if data.guessed_column else "subfolder"
                say(f"No {what} of {data.origin} is named after a source class, so its images count as unlabelled.")
                return None
            raise FastudaError(
                f"{data.origin} has no class in common with the source: it has {some(data.classes, len(data.classes))}"
                f"; the source has {some(self.names, len(self.names))}. {advice}".rstrip()
            )
        _say_what_was_guessed(data)
        extra = [name for name in data.classes if name not in places]
        if extra:
            listed = some(extra, len(extra), limit=10)
            warn(f"{data.origin} has classes that the source lacks, which count as errors: {listed}.")
        places |= {name: len(self.names) + place for place, name in enumerate(extra)}
        table = np.array([*(places[name] for name in data.classes), UNLABELLED])
        return Truth(table[data.labels], (*self.names, *extra))

    def places(self, data: Index) -> dict[str, int]:
        """The position among the source's classes of each of `data`'s that has one."""
        own = {name: place for place, name in enumerate(self.names)}
        by_number = {number: own[name] for name, number in self.numbers.items()}
        by_name = _matched(data.classes, own)
        if not (self.numbers and data.numbers):
            # Bare numbers on one side meet names on the other through their folders.
            if by_name:
                return by_name
            theirs = _matched(data.folders, own)
            return _matched(data.classes, {name: by_number[number] for name, number in self.folders.items()}) or {
                str(data.folders[name]): place for name, place in theirs.items()
            }

        named = not (_bare(self.numbers) or _bare(data.numbers))
        their_folders = _class_folders(data.numbers, data.folders)
        shared = _matched(their_folders, _class_folders(self.numbers, self.folders))
        for name in (name for name, number in shared.items() if number != their_folders[name]):
            problem = (
                f"{data.origin} and the source disagree in their numbering: {name!r} is {their_folders[name]} there "
                f"and {shared[name]} in the source."
            )
            if not named:
                raise FastudaError(f"{problem} Number both alike, or use class names.")
            warn(f"{problem} The numbers are set aside, and classes are matched by folder name.")
            return by_name
        numbered = {name: by_number[number] for name, number in data.numbers.items() if number in by_number}
        if not named:
            return numbered
        if 2 * len(by_name) < len(numbered) == len(data.numbers) and len(numbered) > 1:
            other = next(name for name in numbered if name not in by_name)
            warn(
                f"The folders of {data.origin} have other names than the source's, so classes are matched by number: "
                f"{other!r} counts as {self.names[numbered[other]]!r}."
            )
            return numbered
        return by_name


def _matched(names: Iterable[str], known: Mapping[str, int]) -> dict[str, int]:
    """Each name's value in `known`, by its exact spelling or else by one that only it resembles."""
    keys = Counter(map(match_key, known))
    loose = {key: value for name, value in known.items() if keys[key := match_key(name)] == 1}
    found = {name: known.get(name, loose.get(match_key(name))) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def _bare(numbers: dict[str, int]) -> bool:
    """Whether the classes have numbers and no other names."""
    return all(name == str(number) for name, number in numbers.items())


def _class_folders(numbers: dict[str, int], folders: dict[str, int]) -> dict[str, int]:
    return folders if _bare(numbers) else numbers


def _say_what_was_guessed(data: Index) -> None:
    if data.guessed_column:
        say(f"The labels of {data.origin} come from the column(s) {data.guessed_column}.")


def _warn_of_classes_a_level_down(source: Index) -> None:
    """`monday/cat`, `monday/dog`, `tuesday/cat`: either level could be the classes."""
    if source.surely_labelled or source.guessed_column:
        return
    below: dict[int, set[str]] = defaultdict(set)
    for path, label in zip(source.paths, source.labels.tolist(), strict=True):
        below[label].add(os.path.basename(os.path.dirname(path)))
    if len(common := set.intersection(*below.values())) > 1:
        warn(
            f"The classes of {source.origin} are taken to be {some(source.classes, len(source.classes))}. Each also "
            f"has the folders {some(sorted(common), len(common))}; if those are the classes, list the images in a file."
        )
