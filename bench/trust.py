"""Fits the weights with which the head of `auto` judges its own votes. It sees only the tuning tasks."""

from collections.abc import Iterator
from pathlib import Path

import torch
import typer
from features import Case, domain, load, make_case
from regimes import PAIRS, Task, tasks
from torch import Tensor

from fastuda.memory.graph import Graph
from fastuda.methods.fitting.neighbours import Problem, examine, fit_neighbour_head
from fastuda.models.fitted_heads import blend

WEIGHTS = {"DINOv2-small": 2.0, "ResNet-50": 1.0}  # the first is the default
# Set by hand: it matters where a target is very like its source and a stranger is not, which these tasks hardly show.
OUTLYING_CUE, OUTLYING_WEIGHT = 3, -8.0


def cases(data: Path) -> Iterator[tuple[float, Case]]:
    """Each domain is also adapted to itself, so that confidence stays high where there is no shift."""
    for backbone, weight in WEIGHTS.items():
        for task in tasks("tuning", draws=2):
            yield weight, load(task, data, backbone)
        for name in sorted({name for pair in PAIRS["tuning"] for name in pair}):
            whole = domain(data / name, backbone)
            halves = (whole.taking(torch.arange(first, len(whole.labels), 2)) for first in (0, 1))
            yield weight, make_case(Task(name, name, "even"), *halves)


def rows_of(problem: Problem, truth: Tensor, weight: float) -> Tensor:
    """For each image: its cues, their deviation, its top vote, a guess's chance, whether it is right, its weight."""
    head = fit_neighbour_head(problem)
    evidence = examine(head, problem.target)
    cues = blend(evidence.cues, Graph.of(head.bank, problem.search).smooth(evidence.cues), *evidence[-2:])
    top, labels = evidence.votes.max(1)
    constants = torch.tensor([1 / problem.classes, weight / len(top)]).expand(len(top), 2)
    deviation = evidence.cues[:, 0].std(correction=0).expand(len(top))
    return torch.column_stack([cues, deviation, top, constants[:, 0], labels == truth, constants[:, 1]])


def fit(rows: Tensor) -> list[float]:
    cues, (top, guess, right, weights) = rows[:, :-4].double(), rows[:, -4:].double().T
    found = torch.zeros(cues.shape[1] + 1, dtype=torch.float64)
    found[OUTLYING_CUE] = OUTLYING_WEIGHT
    found.requires_grad_()

    def loss() -> Tensor:
        confidence = guess + (top - guess) * (cues @ found[:-1] + found[-1]).sigmoid()
        value = torch.nn.functional.binary_cross_entropy(confidence.clamp(1e-3, 1 - 1e-3), right, weights)
        (found.grad,) = torch.autograd.grad(value := value / weights.mean(), found)
        found.grad[OUTLYING_CUE] = 0
        return value

    torch.optim.LBFGS([found], max_iter=200, line_search_fn="strong_wolfe").step(loss)
    return [round(each, 2) for each in found.tolist()]


def main(data: Path) -> None:
    found = list(cases(data))
    print("RELIABILITY =", fit(torch.cat([rows_of(case.problem, case.truth, weight) for weight, case in found])))
    rows = torch.cat([rows_of(case.with_only_a_classifier(), case.truth, weight) for weight, case in found[::3]])
    rows[:, [0, 2, 3, 4]] = 0  # these cues need source images
    print("RELIABILITY_WITHOUT_SOURCE =", fit(rows))


if __name__ == "__main__":
    typer.run(main)
