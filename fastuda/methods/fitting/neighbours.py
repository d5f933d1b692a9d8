"""Fits the head of `auto`, from top to bottom."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fastuda.data.index import UNLABELLED
from fastuda.memory.graph import Graph
from fastuda.memory.search import Search
from fastuda.methods.fitting.examples import Examples, even_sample, places_in_group
from fastuda.methods.fitting.mistakes import fit_to_mistakes
from fastuda.methods.fitting.mixture import fit_correction
from fastuda.methods.fitting.probe import logistic_regression
from fastuda.methods.fitting.space import fit_space
from fastuda.models.fitted_heads import (
    MOST_ANCHORS,
    PRIOR_WEIGHT,
    Affine,
    Evidence,
    NeighbourHead,
)

ROWS_AT_ONCE = 1024
MOST_BANKED = 20_000
MOST_SOURCE_IMAGES = 100_000
MOST_CELLS = 2**24  # of images by classes
# The weights of a head's cues, that of the first cue's deviation over the target, and a bias. The deviation is large
# where strangers mix with the known classes. bench/trust.py fits them on the benchmark's tuning tasks.
RELIABILITY = (9.88, 0.68, 1.11, -8.0, -10.88, -0.76)
RELIABILITY_WITHOUT_SOURCE = (0.0, 1.88, 0.0, -8.0, 0.0, 2.91)
# An image is outlying if it is this many times as far from the source as most of the target is.
OUTLYING, USUAL_QUANTILE, LEAST_USUAL_DISTANCE = 1.35, 0.7, 0.05
# A classifier that was trained to the end is sure of everything. Its logits shrink until its usual lead is this.
USUAL_LEAD = 2.0
LABEL_WEIGHT = 20.0  # of a given label, beside the neighbours of its image
LABEL_TRUST = 5.0
TRUST_SPREAD = 1.0  # how far labels may move the log-odds, as the deviation of a Gaussian prior


def bank_limit(classes: int) -> int:
    """The most target images that a fit looks at, which bounds its time and the model's size."""
    return min(MOST_BANKED, MOST_CELLS // classes)


def source_limit(classes: int) -> int:
    return min(MOST_SOURCE_IMAGES, 2 * MOST_CELLS // classes)


def kept_of_source(source: Examples) -> Examples:
    """Enough for a later fit that has no source images."""
    return source.taking(torch.from_numpy(even_sample(source.labels.numpy(), MOST_ANCHORS)))


@dataclass(frozen=True)
class Problem:
    """`given` are labelled target images. A trained `classifier` takes the probe's place, and needs no `source`."""

    classes: int
    target: Tensor
    search: Search
    source: Examples | None = None
    given: Examples | None = None
    classifier: Affine | None = None

    @property
    def banked(self) -> Tensor:
        return torch.cat([self.target, self.given.features]) if self.given else self.target

    @property
    def labels(self) -> Tensor:
        """Those of the `banked` features."""
        unknown = torch.full((len(self.target),), UNLABELLED)
        return torch.cat([unknown, self.given.labels]) if self.given else unknown


class _Target(NamedTuple):
    features: Tensor
    points: Tensor
    graph: Graph


@torch.no_grad()
def fit_neighbour_head(problem: Problem) -> NeighbourHead:
    """Its bank holds the target, and then the labelled images."""
    prior, source, given = NeighbourHead(problem.target.shape[1], problem.classes).eval(), problem.source, problem.given
    features = problem.banked
    fit_space(prior, source.features if source else features, features)
    if source:
        source = source._replace(features=_points(prior, source.features))
        _set_anchors(prior, source)
    if problem.classifier:
        _inherit(prior, problem.classifier, features)
    elif source:
        prior.probe.set(*logistic_regression(source))
    target = _linked(prior, features, problem.search)
    points, head = target.points, _adapted(prior, source, target, torch.full((len(features),), UNLABELLED))
    if not given:
        return head

    logits = head.adapted_logits(points, head.prior_logits(features, points))

    def taught(labels: Tensor) -> NeighbourHead:
        corrected, known = deepcopy(prior), labels != UNLABELLED
        weight, bias = fit_to_mistakes(points, logits, labels)
        probe = prior.probe.weight + weight / PRIOR_WEIGHT, prior.probe.bias + bias / PRIOR_WEIGHT
        if source and not problem.classifier:  # the mean of the two ways to learn is safer than either
            joined = logistic_regression(kept_of_source(source).joined_by(Examples.of(points[known], labels[known])))
            probe = (probe[0] + joined[0]) / 2, (probe[1] + joined[1]) / 2
        corrected.probe.set(*probe)
        return _adapted(corrected, source, target, labels)

    head = taught(problem.labels)
    head.shift_trust(_trust_shift(taught, features, problem.labels))
    return head


@torch.no_grad()
def follow_backbone(fitted: NeighbourHead, problem: Problem) -> NeighbourHead:
    """The same classifier, with the anchors and the bank of a backbone that has been trained to serve it."""
    head = deepcopy(fitted).cpu()
    if problem.source:
        _set_anchors(head, problem.source._replace(features=_points(head, problem.source.features)))
    target = _linked(head, problem.banked, problem.search)
    head.trust = _trust(head, _fill_bank(head, target, problem.labels), target.graph, problem.labels)
    return head


def examine(head: NeighbourHead, features: Tensor) -> Evidence:
    return Evidence(*map(torch.cat, zip(*map(head.examine, features.split(ROWS_AT_ONCE)), strict=True)))


def _points(head: NeighbourHead, features: Tensor) -> Tensor:
    return torch.cat([head.points(part) for part in features.split(ROWS_AT_ONCE)])


def _linked(head: NeighbourHead, features: Tensor, search: Search) -> _Target:
    points = _points(head, features)
    return _Target(features, points, Graph.of(normalize(points, dim=1), search))


def _set_anchors(head: NeighbourHead, source: Examples) -> None:
    """A class with too few images repeats them. A small source's come first, so that a large one leaves them room."""
    source = source.taking(source.weights.argsort(descending=True, stable=True))
    units, room = normalize(source.features, dim=1), head.anchors.shape[1]
    places = torch.from_numpy(places_in_group(source.labels.numpy()))
    head.anchors[source.labels[places == 0]] = units[places == 0, None]
    head.anchors[source.labels[places < room], places[places < room]] = units[places < room]


def _inherit(head: NeighbourHead, classifier: Affine, target: Tensor) -> None:
    first, second = classifier(target).topk(2).values.T
    shrink = max(float((first - second).median()) / USUAL_LEAD, 1)
    head.inherited.set(classifier.weight / shrink, classifier.bias / shrink)


def _smoothed(votes: Tensor, graph: Graph, labels: Tensor) -> Tensor:
    known = (labels != UNLABELLED)[:, None]
    answers = one_hot(labels[known[:, 0]], votes.shape[1]).float()
    return graph.smooth(votes.masked_scatter(known, answers), torch.where(known, LABEL_WEIGHT, 1.0))


def _adapted(prior: NeighbourHead, source: Examples | None, target: _Target, labels: Tensor) -> NeighbourHead:
    """`source` is in the space of `prior`, which is the head before it has seen the target."""
    head, smooth = deepcopy(prior), partial(_smoothed, graph=target.graph, labels=labels)
    logits = head.prior_logits(target.features, target.points)
    head.correction.set(*fit_correction(target.points, logits, smooth, source, head.probe))
    cues = _fill_bank(head, target, labels)
    *weights, for_deviation, bias = RELIABILITY if source else RELIABILITY_WITHOUT_SOURCE
    head.reliability.set(torch.tensor(weights)[:, None], bias + for_deviation * cues[:, 0].std(correction=0))
    head.trust = _trust(head, cues, target.graph, labels)
    return head


def _fill_bank(head: NeighbourHead, target: _Target, labels: Tensor) -> Tensor:
    """All of it but the trust. Returns the images' cues."""
    features, points, graph = target
    head.reserve(len(points))
    head.bank, head.reach = normalize(points, dim=1), graph.reach
    head.votes = _smoothed(head.adapted_logits(points, head.prior_logits(features, points)).softmax(1), graph, labels)
    usual = head.examine(features[:ROWS_AT_ONCE])
    head.usual_closeness.copy_(usual.closeness.median())
    head.outlying_from.copy_(OUTLYING * (1 - usual.cues[:, 0]).quantile(USUAL_QUANTILE).clamp_min(LEAST_USUAL_DISTANCE))
    return examine(head, features).cues


def _trust(head: NeighbourHead, cues: Tensor, graph: Graph, labels: Tensor) -> Tensor:
    return graph.smooth(head.reliability(cues).masked_fill((labels != UNLABELLED)[:, None], LABEL_TRUST))


def _trust_shift(taught: Callable[[Tensor], NeighbourHead], features: Tensor, labels: Tensor) -> Tensor:
    """The likeliest change to every image's trust, from how each half of the labels fares under a fit to the other."""
    shifts = torch.linspace(-4, 4, 81)
    likelihood = -((shifts / TRUST_SPREAD) ** 2) / 2
    by_class = labels.argsort(stable=True)[int((labels == UNLABELLED).sum()) :]
    for hidden in filter(len, (by_class[::2], by_class[1::2])):
        head = taught(labels.index_fill(0, hidden, UNLABELLED))
        evidence = examine(head, features[hidden])
        top, guesses = evidence.votes.max(1, keepdim=True)
        confidence = head.probabilities(top, head.trust_in(evidence) + shifts).clamp(1e-4, 1 - 1e-4)
        likelihood += torch.where(guesses == labels[hidden, None], confidence, 1 - confidence).log().sum(0)
    return shifts[likelihood.argmax()]
