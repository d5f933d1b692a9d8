"""Kang, Jiang, Yang and Hauptmann, "Contrastive Adaptation Network for Unsupervised Domain Adaptation", CVPR 2019."""

from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fastuda.loaders.samplers import Sampler, by_class
from fastuda.losses.plain import gaussian_kernel
from fastuda.memory.centres import centres_of, nearest_centres
from fastuda.methods import SOURCE, WEAK, Context, Method, MethodOptions, Outputs, Stage, Stream, Survey, Update
from fastuda.methods.terms.dan import SCALES
from fastuda.runtime.sections import Count, NonNegative, Positive

MOST_ROUNDS = 50  # of k-means
DROPPED = -1


class CAN(Method, name="can"):
    """Clusters label the target. Each class should then look alike in both domains, and unlike the other classes."""

    source_labels: Tensor
    target_labels: Tensor

    class Options(MethodOptions):
        weight: NonNegative = 0.3
        refreshes: Count = Field(20, description="how often the target is clustered")
        distance: Positive = Field(0.5, description="drop images whose (1 - cosine) / 2 to their centre is above this")
        fewest: Count = Field(3, description="drop classes that are left with fewer target images")
        per_class: Count = Field(3, description="images of a class in a batch")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.register_buffer("source_labels", torch.zeros(context.source_images, dtype=torch.int64))
        self.register_buffer("target_labels", torch.full((context.target_images,), DROPPED))

    def stages(self) -> list[Stage]:
        paired = (
            Stream("paired_source", SOURCE.data, sampler=partial(self.sampler, "source_labels")),
            Stream("paired_target", WEAK.data, sampler=partial(self.sampler, "target_labels")),
        )
        update = Update((SOURCE, *paired), (self.source_loss, self.weighted(self)))
        adapting = Stage(self.adapting_steps, (update,), self.cluster, self.options.refreshes, adapts=True)
        return [self.warm_up(), adapting]

    def cluster(self, survey: Survey) -> None:
        """Spherical k-means from the source's class centres. A cluster that empties goes back to the source's."""
        z, classes = survey.target().z, self.context.classes
        start = centres_of(survey.source_z(), survey.source_labels, classes)
        cosines, labels = nearest_centres(z, start)
        for _ in range(MOST_ROUNDS):
            centres, before = centres_of(z, labels, classes), labels
            cosines, labels = nearest_centres(z, torch.where(centres.any(1, keepdim=True), centres, start))
            if torch.equal(labels, before):
                break
        near = (1 - cosines) / 2 <= self.options.distance
        enough = labels[near].bincount(minlength=classes) >= self.options.fewest
        self.target_labels.copy_(torch.where(near & enough[labels], labels, DROPPED))
        self.source_labels.copy_(survey.source_labels)

    def sampler(self, buffer: str) -> Sampler:
        labels, classes = self.get_buffer(buffer).cpu().numpy(), self.target_labels.unique().cpu().numpy()
        if classes.max() == DROPPED:  # any batch will do, as the loss leaves it out
            return by_class(np.full_like(labels, DROPPED), classes, self.options.per_class)
        return by_class(labels, classes[classes != DROPPED], self.options.per_class)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """Both batches have the same class in the same place."""
        labels = self.target_labels[outputs.index["paired_target"]]
        same, size = labels[:, None] == labels, len(labels)
        z = torch.cat([outputs.views["paired_source"].z, outputs.views["paired_target"].z])
        sizes = same.sum(1).to(z.dtype)
        # Entry (i, j) of `means` is the kernel's mean between the class of row i and that of row j.
        averaging = torch.block_diag(*[same / sizes] * 2)
        means = averaging @ gaussian_kernel(z, SCALES) @ averaging
        own = means.diagonal()
        discrepancies = own[:size, None] + own[size:] - 2 * means[:size, size:]
        weights = (labels != DROPPED) / (sizes[:, None] * sizes)  # each pair of classes adds up to 1

        def mean(pairs: Tensor) -> Tensor:
            return (discrepancies * weights * pairs).sum() / (weights * pairs).sum().clamp_min(1)

        return {"within": mean(same), "between": -mean(~same)}
