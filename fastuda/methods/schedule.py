"""From the terms that a method names to its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import nn
from torch.nn.functional import cross_entropy

from fastuda.methods.fitting.probe import fit_probe
from fastuda.methods.method import Method
from fastuda.methods.rebalance import Rebalance
from fastuda.methods.registry import known_terms
from fastuda.methods.stage import Stage, Update, Values, source_loss
from fastuda.methods.streams import LABELLED, SOURCE, Outputs
from fastuda.methods.survey import Survey
from fastuda.methods.term import Context, Term, TermOptions
from fastuda.models.fitted_heads import ProbeHead

LABELLED_WEIGHT = 0.5


class Schedule(NamedTuple):
    """`modules` hold the method's own parameters and state, which are trained and checkpointed with the network."""

    stages: list[Stage]
    modules: nn.ModuleDict


def make_schedule(options: Mapping[str, TermOptions], context: Context, rebalance: bool = False) -> Schedule:
    terms = [known_terms()[name](each, context) for name, each in options.items()]
    modules = nn.ModuleDict({term.name: term for term in terms})
    if isinstance(context.network.head, ProbeHead):
        return Schedule([Stage(range(0), refresh=partial(_fit_probe, context))], modules)
    stages = terms[0].stages() if terms and isinstance(terms[0], Method) else _sum_of(terms, context)
    if rebalance:
        modules["rebalance"] = balancer = Rebalance(context)
        stages = balancer.applied_to(stages)
    return Schedule([_with_labels(stage, context) for stage in stages] if context.labelled_images else stages, modules)


def _fit_probe(context: Context, survey: Survey) -> None:
    problem = survey.problem(np.arange(0))
    assert problem.source
    fit = partial(fit_probe, problem.source, problem.given, context.classes)
    context.network.head.load_state_dict(survey.once(fit).state_dict())


def _with_labels(stage: Stage, context: Context) -> Stage:
    """The labelled target images join the first update that trains the backbone."""
    # A batch of a few images, each many times over, must not outweigh the source.
    weight = LABELLED_WEIGHT * min(context.labelled_images / context.classes, 1)

    def loss(outputs: Outputs) -> Values:
        logits, labels = outputs.views[LABELLED.name].logits, outputs.labels[LABELLED.name]
        return {"labelled": weight * cross_entropy(logits, labels, label_smoothing=context.label_smoothing)}

    updates = list(stage.updates)
    for place, update in enumerate(updates):
        if update.changes is None or context.network.backbone in update.changes:
            updates[place] = replace(update, streams=(*update.streams, LABELLED), losses=(*update.losses, loss))
            break
    return replace(stage, updates=tuple(updates))


def _sum_of(terms: Sequence[Term], context: Context) -> list[Stage]:
    """The source's cross-entropy throughout, and a new stage wherever a term joins it."""
    stages = []
    for first, stop in pairwise(sorted({0, context.steps, *(term.first_step for term in terms)})):
        active = [term for term in terms if term.first_step <= first]
        streams = tuple(dict.fromkeys([SOURCE, *(stream for term in active for stream in term.streams)]))
        update = Update(streams, (source_loss(context.label_smoothing), *(term.weighted(term) for term in active)))
        begin = partial(_begin, [term for term in active if term.first_step == first])
        stages.append(Stage(range(first, stop), (update,), begin, adapts=bool(active)))
    return stages


def _begin(terms: Sequence[Term], survey: Survey) -> None:
    for term in terms:
        term.begin(survey)
