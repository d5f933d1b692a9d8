"""What target labels, a second source and the lack of source images are worth, when frozen. See docs/accuracy.md."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch
import typer
from features import Case, load
from regimes import Task, tasks
from tables import Save, show
from torch import Tensor

from fastuda.data.index import UNLABELLED
from fastuda.evaluation.estimates import opinion_of
from fastuda.evaluation.suggestions import most_worth_labelling
from fastuda.methods.fitting.examples import Examples, places_in_group
from fastuda.methods.fitting.neighbours import Problem, fit_neighbour_head, kept_of_source
from fastuda.methods.fitting.probe import fit_probe

OFFICE = {"office31/amazon", "office31/dslr", "office31/webcam"}
Gains = Iterator[tuple[str, float]]


def predictions(problem: Problem, case: Case) -> Tensor:
    return fit_neighbour_head(problem)(case.problem.target).p


def with_labels(case: Case, rows: Tensor) -> tuple[Problem, Tensor]:
    """The problem, and which images are left to score on. The user leaves a stranger's label empty."""
    given = torch.zeros(len(case.truth), dtype=torch.bool).index_fill(0, rows, True) & (case.truth != UNLABELLED)
    examples = Examples.of(case.problem.target[given], case.truth[given]) if given.any() else None
    return case.changed(target=case.problem.target[~given], given=examples), ~given


def three_a_class(case: Case, plain: Tensor) -> Gains:
    """A smaller class keeps one image to be scored on."""
    sizes = (case.truth + 1).bincount()[case.truth + 1]
    places = torch.from_numpy(places_in_group(case.truth.numpy()))  # the images are in a random order
    problem, rest = with_labels(case, (places < (sizes - 1).clamp_max(3)).nonzero()[:, 0])
    p, probe = predictions(problem, case), fit_probe(problem.source, problem.given, problem.classes)
    accuracy = case.accuracy(p.argmax(1), rest)
    yield "3 labels a class, over `auto` without them", accuracy - case.accuracy(plain.argmax(1), rest)
    yield (
        "3 labels a class, over the probe with them",
        accuracy - case.accuracy(probe(case.problem.target).p.argmax(1), rest),
    )
    errors = [abs(float((each.amax(1) - (each.argmax(1) == case.truth).float())[rest].mean())) for each in (plain, p)]
    yield "3 labels a class: the fall in the estimate's error", 100 * (errors[0] - errors[1])


def suggested(case: Case, points: Tensor, chances: Tensor) -> Gains:
    count = min(max(case.problem.classes, 20), len(case.truth) // 4)
    picks = torch.tensor(most_worth_labelling(points, chances, count)), torch.arange(count)
    (first, first_rest), (second, second_rest) = (with_labels(case, rows) for rows in picks)
    ours, theirs = (predictions(problem, case).argmax(1) for problem in (first, second))
    yield "Suggested labels over random ones", case.accuracy(ours, first_rest) - case.accuracy(theirs, second_rest)
    neither = first_rest & second_rest
    yield "The same, on the images in neither set", case.accuracy(ours, neither) - case.accuracy(theirs, neither)


def without_source(case: Case, plain: Tensor) -> Gains:
    source, classes, target = case.problem.source, case.problem.classes, case.problem.target
    probe = case.accuracy(fit_probe(source, None, classes)(target).p.argmax(1))
    yield "`auto` with source images, over the probe", case.accuracy(plain.argmax(1)) - probe
    kept = kept_of_source(source)
    kept = kept._replace(features=kept.features.bfloat16().float())
    yield "The same from `--init` alone", case.accuracy(predictions(case.changed(source=kept), case).argmax(1)) - probe
    problem = case.with_only_a_classifier()
    own = case.accuracy(problem.classifier(target).argmax(1))
    yield "From a classifier alone, over that classifier", case.accuracy(predictions(problem, case).argmax(1)) - own


def two_sources(task: Task, case: Case, plain: Tensor, data: Path, backbone: str) -> Gains:
    """Only Office-31 has a third domain. Where the source keeps all classes, so does that one."""
    if task.source not in OFFICE or case.problem.classes < 31:
        return
    (third,) = OFFICE - {task.source, task.target}
    sources = case.problem.source, load(Task(third, task.target, "even"), data, backbone).problem.source
    origins = torch.cat([torch.full_like(each.labels, number) for number, each in enumerate(sources)])
    both = Examples.of(
        torch.cat([each.features for each in sources]), torch.cat([each.labels for each in sources]), origins
    )
    other, joined = (
        case.accuracy(predictions(case.changed(source=each), case).argmax(1)) for each in (sources[1], both)
    )
    yield "Two sources, over the better one alone", joined - max(other, case.accuracy(plain.argmax(1)))


def main(
    data: Path, only: str = "set aside", backbone: str = "DINOv2-small", draws: int = 2, save: Save = False
) -> None:
    gains: dict[str, list[float]] = defaultdict(list)
    for task in tasks(only, draws):
        case = load(task, data, backbone)
        head = fit_neighbour_head(case.problem)
        plain, opinion = head(case.problem.target).p, opinion_of(head, case.problem.target)
        for name, gain in [
            *three_a_class(case, plain),
            *suggested(case, opinion.points, opinion.chances),
            *without_source(case, plain),
            *two_sources(task, case, plain, data, backbone),
        ]:
            gains[name].append(gain)
    rows = [[name, len(each), f"{mean(each):+.1f}", f"{min(each):+.1f}"] for name, each in gains.items()]
    show(f"knowledge-{backbone.lower()}", [f"Points, with {backbone}", "Tasks", "Mean", "Worst"], rows, save)


if __name__ == "__main__":
    typer.run(main)
