"""From the terms that a method names to its stages."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from fastuda.methods.method import Method
from fastuda.methods.rebalance import Rebalance
from fastuda.methods.registry import known_terms
from fastuda.methods.stage import Stage, Update, source_loss
from fastuda.methods.streams import SOURCE
from fastuda.methods.survey import Survey
from fastuda.methods.term import Context, Term, TermOptions


class Schedule(NamedTuple):
    """`modules` hold the method's own parameters and state, which are trained and checkpointed with the network."""

    stages: list[Stage]
    modules: nn.ModuleDict


def make_schedule(options: Mapping[str, TermOptions], context: Context, rebalance: bool = False) -> Schedule:
    terms = [known_terms()[name](each, context) for name, each in options.items()]
    modules = nn.ModuleDict({term.name: term for term in terms})
    stages = terms[0].stages() if terms and isinstance(terms[0], Method) else _sum_of(terms, context)
    if rebalance:
        modules["rebalance"] = balancer = Rebalance(context)
        stages = balancer.applied_to(stages)
    return Schedule(stages, modules)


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
