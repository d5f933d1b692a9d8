"""The default method. docs/auto.md explains it, and `fitting/` fits its head."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.data.index import Integers
from fastuda.loaders.samplers import Sampler, shuffled
from fastuda.methods import SOURCE, STRONG, Context, Method, Outputs, Stage, Survey, TermOptions, Update
from fastuda.methods.fitting.neighbours import bank_limit, fit_neighbour_head, follow_backbone
from fastuda.models.fitted_heads import NeighbourHead, sharpen
from fastuda.runtime.sections import Count, Fraction

PASSES = 3
MOST_REFRESHES = 30
SOURCE_IMAGES = 2048  # about as many as a refresh passes through the backbone


def steps_for(target_images: int, batch_size: int) -> int:
    """For a trained backbone: a few passes over the target, since the fitted head is good from the start."""
    return min(max(PASSES * target_images // batch_size, 75), 10_000)


class Auto(Method, name="auto"):
    """Neighbours and views agree, under class shares that it estimates. Its confidence is calibrated."""

    run_defaults: ClassVar = {"holdout": 0.0}
    head_kind = NeighbourHead
    fits: Tensor
    ceiling: Tensor  # the mean confidence before the backbone has seen the target

    class Options(TermOptions):
        refreshes: Count | None = Field(
            None, description="how often the head is fitted in a stage; default: by the data's size"
        )
        fixed: Fraction = Field(0.5, description="share of a trained backbone's layers, from its input on, that stay")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        limit = bank_limit(context.classes)
        self.banked = min(context.target_images, limit)
        context.network.head.reserve(self.banked + min(context.labelled_images, limit))
        self.register_buffer("fits", torch.zeros((), dtype=torch.int64))
        self.register_buffer("ceiling", torch.full((), -1.0))
        if context.starts_trained:
            weights = list(context.network.backbone.parameters())
            for weight in weights[: int(options.fixed * len(weights))]:
                weight.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """A trained backbone keeps its BatchNorm statistics, so that the head sees the features it was fitted on."""
        super().train(mode)
        self.context.network.backbone.train(mode and not self.context.starts_trained)
        return self

    def stages(self) -> list[Stage]:
        context, end = self.context, self.context.steps
        if not any(weight.requires_grad for weight in context.network.backbone.parameters()):
            return [Stage(range(0), refresh=self.fit, adapts=True)]
        first = min(round(self.options.start * end), end - 1) if context.source_images else 0
        streams, losses = (replace(STRONG, sampler=self.sampler),), (self.weighted(self),)
        update = (
            Update((SOURCE, *streams), (self.source_loss, *losses))
            if context.source_images
            else Update(streams, losses)
        )
        warm_up = Stage(range(first), (Update((SOURCE,), (self.source_loss,)),), self.fit, self.refreshes(first))
        return [
            *([warm_up] if first else []),
            Stage(range(first, end), (update,), self.fit_modestly, self.refreshes(end - first), adapts=True),
            Stage(range(end, end), refresh=self.fit_modestly),
        ]

    def refreshes(self, steps: int) -> int:
        """By default, they cost a small part of what the steps do."""
        affordable = steps * self.context.batch_size // (2 * self.banked + SOURCE_IMAGES)
        return int(self.options.refreshes or min(max(affordable, 2), MOST_REFRESHES))

    def positions(self) -> Integers:
        """Of the images in the bank. Where the target is larger, each fit takes the next ones."""
        return (int(self.fits) * self.banked + np.arange(self.banked)) % self.context.target_images

    def sampler(self) -> Sampler:
        return shuffled(self.positions())

    def fit(self, survey: Survey) -> None:
        self.fits += 1
        head, problem = self.context.network.head, survey.problem(self.positions())
        # A new fit would start from the source again, and lose what the backbone has learnt of the target.
        fit = (
            partial(follow_backbone, head) if self.context.starts_trained and self.ceiling >= 0 else fit_neighbour_head
        )
        head.load_state_dict(survey.once(lambda: fit(problem).state_dict()))

    def fit_modestly(self, survey: Survey) -> None:
        """Training on its own votes makes a backbone agree with them, right or wrong, so confidence may not grow."""
        self.fit(survey)
        head = self.context.network.head
        top, trust = sharpen(head.votes[: self.banked]).amax(1, keepdim=True), head.trust[: self.banked]
        shifts = torch.linspace(0, -8, 161, device=top.device)
        confidences = head.probabilities(top, trust + shifts).mean(0)
        if self.ceiling < 0:
            self.ceiling.copy_(confidences[0])
        head.shift_trust(shifts[(confidences - self.ceiling).abs().argmin()])

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """A strong view should get the votes that its centre view got, as far as those are to be trusted."""
        head, view = self.context.network.head, outputs.strong
        rows = (outputs.index[STRONG.name] - self.fits * self.banked) % self.context.target_images
        logits = head.adapted_logits(view.z, view.logits)
        mismatch = cross_entropy(logits, sharpen(head.votes[rows]), reduction="none")
        return {"agreement": (head.trust[rows, 0].sigmoid() * mismatch).mean()}
