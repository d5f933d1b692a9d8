"""A run's data: the sources, the target, and any test data and labelled target images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastuda.data.classes import Classes, Truth
from fastuda.data.files import Files, read_files, under_two_classes
from fastuda.data.index import UNLABELLED, Index, Integers
from fastuda.data.memory import Data
from fastuda.data.ranges import Range, choose, domain_span, fit, fit_together
from fastuda.data.sources import join_sources
from fastuda.runtime.console import say, warn
from fastuda.runtime.errors import FastudaError

SOURCE, TARGET, TEST, LABELLED = "source", "target", "test", "labelled"


@dataclass(frozen=True)
class Task:
    """The labels of the target and the test data are in `truth` alone, which only evaluation reads.

    `labelled` has the target images whose labels were handed over. `origins` numbers each source image's source.
    """

    classes: Classes
    source: Index | None
    target: Index
    test: Index | None
    truth: Truth | None
    labelled: Index | None = None
    origins: Integers | None = None

    @cached_property
    def files(self) -> dict[str, Files]:
        """By role, for the roles that the run has."""
        indices = {SOURCE: self.source, TARGET: self.target, TEST: self.test, LABELLED: self.labelled}
        found = {role: read_files(index) for role, index in indices.items() if index}
        if self.source and (
            clashes := under_two_classes(found[SOURCE].digests, self.source.labels[found[SOURCE].order])
        ):
            first, second = (found[SOURCE].paths[row] for row in clashes[0])
            warn(
                f"{len(clashes):,} source image(s) stand under two classes, such as {first} and {second}. "
                "`fastuda check` lists them."
            )
        return found

    @property
    def scored(self) -> str:
        return TEST if self.test else TARGET

    def labels(self, role: str) -> Integers:
        """Those of the source or of the labelled images, in the order of their `files`."""
        index = {SOURCE: self.source, LABELLED: self.labelled}[role]
        return index.labels[self.files[role].order] if index else np.zeros(0, np.int64)

    def unseen(self, role: str) -> Integers:
        """The positions in its `files` of the images whose labels were not handed over."""
        given = self.files[LABELLED].digests if self.labelled else np.zeros(0, np.uint64)
        return np.flatnonzero(~np.isin(self.files[role].digests, given))

    def ranges(self, given: Range | None) -> dict[str, Range | None]:
        """For each role that has deep images, the values that become black and white."""
        spans = {role: domain_span(each.spans) for role, each in self.files.items()}
        if given:
            if not any(spans.values()):
                warn("pixel_range has no effect, as no image has more than 8 bits a channel.")
            return {role: span and given for role, span in spans.items()}
        self._refuse_sources_of_two_depths()
        ranges = dict(zip((SOURCE, TARGET), fit_together(spans.get(SOURCE), spans[TARGET]), strict=True))
        for role, found in ranges.items():
            if found:
                say(f"The {role} has images of more than 8 bits. Their values from {found} become black to white.")
        stored = [each for each in reversed(ranges.values()) if each]
        return {
            role: ranges[role] if role in ranges else span and choose(stored, span, len(self.files[role].paths))
            for role, span in spans.items()
        }

    def _refuse_sources_of_two_depths(self) -> None:
        if self.origins is None:
            return
        spans, origins = self.files[SOURCE].spans, self.origins[self.files[SOURCE].order]
        deep = [span for number in np.unique(origins) if (span := domain_span(spans[origins == number]))]
        for span in deep[1:]:
            if len(set(fit_together(deep[0], span))) > 1:
                raise FastudaError(
                    f"One source has values from {fit(deep[0])}, and another from {fit(span)}. Bring them to one scale."
                )


class Places(NamedTuple):
    sources: Sequence[Data]
    target: Data
    test: Data = None
    target_labels: Data = None


def read_task(
    places: Places,
    read: Callable[..., Index],
    unlabelled: bool = False,
    known: Classes | None = None,
    occurring: Sequence[str] | None = None,
) -> Task:
    """The classes are a trained classifier's `known` ones or else the sources', cut down to those `occurring`.

    With `unlabelled`, nothing in the target is taken for a label.
    """
    source = origins = None
    if places.sources:
        source, origins = join_sources([read(each) for each in places.sources])
        own = Classes.of_source(source)
        known = known or own
    assert known, "the settings have a source or a trained model"
    classes = known.only(occurring) if occurring else known
    if source and classes.names != source.classes:
        labels = classes.relabel(source)
        source, origins = source.relabelled(labels, classes.names), None if origins is None else origins[labels >= 0]

    targets = read(places.target, labels=not unlabelled)
    truth = None if unlabelled else classes.match(targets, "If those are not classes, add --unlabelled-target.")
    tests = read(places.test) if places.test else None
    truth = classes.require(tests) if tests else truth
    task = Task(classes, source, targets.without_labels(), tests and tests.without_labels(), truth, origins=origins)
    return replace(task, labelled=_labelled(read(places.target_labels), classes)) if places.target_labels else task


def _labelled(data: Index, classes: Classes) -> Index | None:
    labels = classes.known_labels(data)
    if (labels == UNLABELLED).all():
        warn(f"{data.origin} has no label yet, so the run goes on without target labels.")
        return None
    return data.relabelled(labels, classes.names)
