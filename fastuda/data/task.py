"""A run's data: the source, the target and any test data."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fastuda.config import Config
from fastuda.console import say, warn
from fastuda.data.classes import Classes, Truth
from fastuda.data.files import Files, read_files, under_two_classes
from fastuda.data.index import Index
from fastuda.data.ranges import Range, choose, domain_span, fit_together
from fastuda.data.readers import read_index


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


def read_task(config: Config) -> Task:
    def read(path: Path, labels: bool = True) -> Index:
        return read_index(path, config.root, config.replace_prefix, labels)

    source = read(config.source)
    classes = Classes.of_source(source)
    target = read(config.target, labels=not config.unlabelled_target)
    advice = "If those are not classes, add --unlabelled-target."
    truth = None if config.unlabelled_target else classes.match(target, advice)
    test = read(config.test) if config.test else None
    truth = classes.require(test) if test else truth
    return Task(classes, source, target.without_labels(), test.without_labels() if test else None, truth)
