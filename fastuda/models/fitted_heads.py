"""Heads that are fitted in closed form, so all their state is buffers. docs/auto.md explains `NeighbourHead`."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fastuda.memory.graph import MIN_DISTANCE, NEIGHBOURS, edge_weights, reach_of
from fastuda.models.network import EMBEDDING, Head, View

# A stored model's predictions depend on these constants.
PRIOR_WEIGHT = 2.0  # the probe is regularised, and so too unsure
ROOT_FLOOR = 0.02  # of an image's mean feature; the root's slope is infinite at 0
MOST_ANCHORS = 16_384
MOST_ANCHORS_A_CLASS = 128
LEAST_RELIABILITY = 0.01  # keeps the order of the classes clear of rounding
MOST_BORROWED = 1.0
CUES = 4


def sharpen(probabilities: Tensor) -> Tensor:
    """Without this, a large class's doubt adds up to a crowd in every absent class."""
    return normalize(probabilities.square(), p=1, dim=1)


def on_sphere(features: Tensor, rooted: Tensor) -> Tensor:
    """Features that follow a ReLU have long tails. Without their roots, a few channels would decide every distance."""
    positive = features.clamp_min(0)
    roots = (positive + ROOT_FLOOR * positive.mean(1, keepdim=True) + 1e-12).sqrt()
    return normalize(torch.where(rooted > 0, roots, features), dim=1)


class Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(inputs, outputs))
        self.register_buffer("bias", torch.zeros(outputs))

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor) -> "Affine":
        affine = cls(*weight.shape)
        affine.set(weight.detach(), bias.detach())
        return affine

    def set(self, weight: Tensor, bias: Tensor) -> None:
        self.weight.copy_(weight)
        self.bias.copy_(bias)

    def forward(self, points: Tensor) -> Tensor:
        return torch.addmm(self.bias, points, self.weight)


class ProbeHead(nn.Module):
    """Logistic regression on features of unit length."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.width, self.classes, self.embedding = width, classes, width
        self.probe = Affine(width, classes)

    def forward(self, features: Tensor) -> View:
        z = normalize(features.float(), dim=1)
        return View(z, z, self.probe(z))


class Evidence(NamedTuple):
    """What a `NeighbourHead` finds out about a batch of images."""

    points: Tensor
    votes: Tensor  # for each class, summing to 1
    cues: Tensor  # of how likely the votes are to be right
    closeness: Tensor  # to the source, beside that to other target images
    neighbours: Tensor  # rows of the bank
    weights: Tensor  # of the image itself, then of those; they sum to 1


def blend(own: Tensor, bank: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    return (weights[..., None] * torch.cat([own[:, None], bank[neighbours]], 1)).sum(1)


class NeighbourHead(nn.Module):
    """A linear classifier, whose vote is joined by those of the nearest target images in a bank.

    Its probabilities are those votes, mixed with a blind guess by how reliable they seem. While the backbone trains, it
    gives only the logits of the classifier that has not seen the target.
    """

    rooted: Tensor
    anchors: Tensor  # classes x images x width: source images, as unit points
    bank: Tensor  # target images, as unit points
    reach: Tensor
    votes: Tensor
    trust: Tensor
    usual_closeness: Tensor
    outlying_from: Tensor  # a distance from the source

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        points = min(width, EMBEDDING)
        self.width, self.classes, self.embedding = width, classes, points
        self.space = Affine(width, points)
        # The sum of these two is the classifier that has not seen the target. The second is the user's own, if any.
        self.probe, self.inherited = Affine(points, classes), Affine(width, classes)
        self.correction, self.reliability = Affine(points, classes), Affine(CUES, 1)
        anchors = min(max(MOST_ANCHORS // classes, 1), MOST_ANCHORS_A_CLASS)
        self.register_buffer("anchors", torch.zeros(classes, anchors, points))
        self.register_buffer("rooted", torch.zeros(()))
        self.register_buffer("usual_closeness", torch.zeros(()))
        self.register_buffer("outlying_from", torch.ones(()))
        self.reserve(0)

    def reserve(self, images: int) -> None:
        """Room in the bank. A step and a checkpoint need the shapes before the first fit."""
        widths = {"bank": (self.anchors.shape[2],), "reach": (), "votes": (self.classes,), "trust": (1,)}
        for name, width in widths.items():
            self.register_buffer(name, self.rooted.new_zeros(images, *width))

    def points(self, features: Tensor) -> Tensor:
        points: Tensor = self.space(on_sphere(features, self.rooted))
        return points

    def prior_logits(self, features: Tensor, points: Tensor) -> Tensor:
        logits: Tensor = self.probe(points) + self.inherited(features)
        return logits

    def adapted_logits(self, points: Tensor, prior_logits: Tensor) -> Tensor:
        logits: Tensor = PRIOR_WEIGHT * prior_logits + self.correction(points)
        return logits

    def examine(self, features: Tensor) -> Evidence:
        points = self.points(features)
        units, prior = normalize(points, dim=1), self.prior_logits(features, points)
        cosines, neighbours = (units @ self.bank.T).topk(min(NEIGHBOURS + 1, self.bank.shape[0]))
        weights = edge_weights(1 - cosines, self.reach[neighbours])
        weights = normalize(torch.cat([torch.ones_like(weights[:, :1]), weights], 1), p=1, dim=1)
        votes = sharpen(blend(self.adapted_logits(points, prior).softmax(1), self.votes, neighbours, weights))

        likeness = (units @ self.anchors.flatten(0, 1).T).unflatten(1, self.anchors.shape[:2]).amax(2)
        support = (((votes * prior.softmax(1)).sum(1) * self.classes - 1) / (self.classes - 1)).clamp(0, 1)
        # Strangers keep to themselves: they are far nearer to other target images than to the source.
        closeness = (reach_of(1 - cosines) / (1 - likeness.amax(1)).clamp_min(MIN_DISTANCE)).log()
        cues = [(votes * likeness).sum(1), (support + 0.02).log() - (1.02 - support).log()]
        cues.append((closeness - self.usual_closeness).clamp(-2, 2))
        cues.append(((1 - cues[0]) / self.outlying_from).clamp_min(1).log())
        return Evidence(points, votes, torch.stack(cues, 1), closeness, neighbours, weights)

    def trust_in(self, evidence: Evidence) -> Tensor:
        """The log-odds that the votes are better than a guess. A new stranger borrows little from its neighbours."""
        own = self.reliability(evidence.cues)
        return torch.minimum(blend(own, self.trust, evidence.neighbours, evidence.weights), own + MOST_BORROWED)

    def shift_trust(self, shift: Tensor) -> None:
        self.reliability.bias += shift
        self.trust += shift

    def probabilities(self, votes: Tensor, trust: Tensor) -> Tensor:
        reliability = trust.sigmoid().clamp_min(LEAST_RELIABILITY)
        return reliability * votes + (1 - reliability) / self.classes

    def forward(self, features: Tensor) -> View:
        if self.training:
            points = self.points(features.float())
            return View(points, points, self.prior_logits(features.float(), points))
        evidence = self.examine(features.float())
        p = self.probabilities(evidence.votes, self.trust_in(evidence))
        return View(evidence.points, evidence.points, p.clamp_min(1e-12).log())


def head_for(tensors: Mapping[str, Tensor], classes: int) -> nn.Module:
    """An empty head of the kind and the shapes that a network's stored `tensors` need."""
    if "head.bank" in tensors:
        head = NeighbourHead(len(tensors["head.space.weight"]), classes)
        head.reserve(len(tensors["head.bank"]))
        return head
    if "head.probe.weight" in tensors:
        return ProbeHead(len(tensors["head.probe.weight"]), classes)
    return Head(tensors["head.bottleneck.weight"].shape[1], classes)
