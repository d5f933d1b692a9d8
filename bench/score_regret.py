"""How far below a task's best candidate does the pick of each label-free score fall? See docs/accuracy.md.

To keep it quick, the named methods train briefly, with their own terms, on the features of the centre views.
"""

from collections import defaultdict
from pathlib import Path
from statistics import mean

import torch
import typer
from baselines import total_loss
from features import SEARCH, Case, load
from regimes import tasks
from tables import Save, show
from torch import Tensor, nn

from fastuda.evaluation.estimates import estimates, opinion_of
from fastuda.evaluation.scores import SCORES, label_free_scores
from fastuda.methods import Context
from fastuda.methods.fitting.neighbours import fit_neighbour_head
from fastuda.methods.fitting.probe import fit_probe
from fastuda.methods.registry import known_terms, term_options
from fastuda.models.network import Head, Network

METHODS, STEPS, WARM_UP, BATCH = ("infomax", "mcc", "pl"), 400, 150, 32


def trained(method: str, case: Case) -> nn.Module:
    torch.manual_seed(0)
    source, target, classes = case.problem.source, case.problem.target, case.problem.classes
    head = Head(target.shape[1], classes)
    context = Context(classes, len(source.labels), len(target), BATCH, SEARCH, Network(nn.Identity(), head), STEPS, 0.1)
    terms = [known_terms()[name](each, context) for name, each in term_options(method, {}, 0, True).items()]
    optimizer = torch.optim.SGD(head.parameters(), 1e-2, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    for step in range(STEPS):
        rows, others = (torch.randint(len(each), (BATCH,)) for each in (source.labels, target))
        views = head(torch.cat([source.features[rows], target[others]])).split(BATCH)
        optimizer.zero_grad()
        total_loss(terms if step >= WARM_UP else [], views, source.labels[rows], rows, others).backward()
        optimizer.step()
    return head.eval()


def main(
    data: Path, only: str = "set aside", backbone: str = "DINOv2-small", draws: int = 2, save: Save = False
) -> None:
    regrets: dict[str, list[float]] = defaultdict(list)
    for task in tasks(only, draws):
        case = load(task, data, backbone)
        problem, judge = case.problem, fit_neighbour_head(case.problem)
        heads = [fit_probe(problem.source, None, problem.classes), judge, *(trained(each, case) for each in METHODS)]
        candidates: list[Tensor] = [head(problem.target).p.detach() for head in heads]
        accuracies = [case.accuracy(p.argmax(1)) for p in candidates]
        scores = [
            label_free_scores(p) | estimates(opinion_of(judge, problem.target, p), range(problem.classes))
            for p in candidates
        ]
        for name in SCORES:
            pick = max(range(len(heads)), key=lambda number: scores[number][name])
            regrets[name].append(max(accuracies) - accuracies[pick])
    rows = [[f"`{name}`", len(each), mean(each), max(each)] for name, each in regrets.items()]
    show("score-regret", ["Points below the best", "Tasks", "Mean", "Worst"], rows, save)


if __name__ == "__main__":
    typer.run(main)
