"""Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", ICML 2020."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.losses.plain import information
from fastuda.memory.centres import centres_of, nearest_centres
from fastuda.methods import WEAK, Context, Method, MethodOptions, Outputs, Stage, Survey, Update
from fastuda.runtime.sections import Count, NonNegative


class SHOT(Method, name="shot"):
    """The classifier stays fixed, and the target's embeddings move to fit it. Adapting needs no source image."""

    run_defaults: ClassVar = {"label_smoothing": 0.1}
    labels: Tensor

    class Options(MethodOptions):
        pseudo_labels: NonNegative = Field(0.3, description="weight of the cross-entropy to the pseudo-labels")
        refreshes: Count = Field(15, description="how often the pseudo-labels are made")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.register_buffer("labels", torch.zeros(context.target_images, dtype=torch.int64))

    def stages(self) -> list[Stage]:
        update = Update((WEAK,), (self.weighted(self),), changes=self.context.network.below_classifier())
        return [self.warm_up(), Stage(self.adapting_steps, (update,), self.label, self.options.refreshes, adapts=True)]

    def label(self, survey: Survey) -> None:
        z, p = survey.target()
        first = nearest_centres(z, p.T @ z).indices
        self.labels.copy_(nearest_centres(z, centres_of(z, first, self.context.classes)).indices)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        mismatch = cross_entropy(outputs.weak.logits, self.labels[outputs.target_index])
        return {"information": -information(outputs.weak.p), "cross_entropy": self.options.pseudo_labels * mismatch}
