"""A run's data: the source, the target and any test data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fastuda.data.classes import Classes, Truth
from fastuda.data.files import Files, read_files, under_two_classes
from fastuda.data.index import Index
from fastuda.data.memory import Data
from fastuda.data.ranges import Range, choose, domain_span, fit_together
from fastuda.data.readers import read_index
from fastuda.runtime.console import say, warn


@dataclass(frozen=True)
class Task:
    """A run's data. Target and test labels are in `truth` alone, which only evaluation reads."""

    classes: Classes
    source: Index
    target: Index
    test: Index | None
    truth: Truth | None

    @cached_property
    def files(self) -> list[Files]:
        """The source's, the target's and any test data's."""
        found = [read_files(index) for index in (self.source, self.target, self.test) if index]
        source = found[0]
        if clashes := under_two_classes(source.digests, self.source.labels[source.order]):
            first, second = (source.paths[row] for row in clashes[0])
            warn(
                f"{len(clashes):,} source image(s) stand under two classes, such as {first} and {second}. "
                "`fastuda check` lists them."
            )
        return found

    def ranges(self, given: Range | None) -> list[Range | None]:
        """For each of `files` that has deep images, the values that become black and white."""
        spans = [domain_span(each.spans) for each in self.files]
        if given:
            if not any(spans):
                warn("pixel_range has no effect, as no image has more than 8 bits a channel.")
            return [span and given for span in spans]
        ranges = list(fit_together(spans[0], spans[1]))
        for role, found in zip(("source", "target"), ranges, strict=True):
            if found:
                say(f"The {role} has images of more than 8 bits. Their values from {found} become black to white.")
        stored = [each for each in reversed(ranges) if each]
        return ranges + [span and choose(stored, span, len(self.test or ())) for span in spans[2:]]


def read_task(
    source: Data, target: Data, test: Data, root: Path | None, replace_prefix: Sequence[str], unlabelled: bool
) -> Task:
    """With `unlabelled`, nothing in the target is taken for a label."""
    sources = read_index(source, root, replace_prefix)
    classes = Classes.of_source(sources)
    targets = read_index(target, root, replace_prefix, labels=not unlabelled)
    truth = None if unlabelled else classes.match(targets, "If those are not classes, add --unlabelled-target.")
    tests = read_index(test, root, replace_prefix) if test else None
    truth = classes.require(tests) if tests else truth
    return Task(classes, sources, targets.without_labels(), tests.without_labels() if tests else None, truth)
