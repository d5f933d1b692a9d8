from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.losses import cross_correlation, instance_correlation
from fastuda.losses.plain import neighbor_weights
from fastuda.memory.bank import Bank
from fastuda.memory.search import MAX_NEIGHBORS
from fastuda.methods.rebalance import is_uneven
from fastuda.methods.streams import Outputs, Views
from fastuda.methods.survey import Survey
from fastuda.methods.term import Context, Term, TermOptions
from fastuda.models.network import EMBEDDING
from fastuda.runtime.sections import NonNegative, Positive

RARE = 0.1  # of an even share of the predictions
SURE = 0.4  # below this mean confidence, uneven predictions say more about the shift than about the target


class NCL(Term, name="ncl"):
    """Neighbourhood consistency: a strong view should agree with its weak view's neighbours."""

    frozen_defaults: ClassVar = {"instance": 10.0, "cautious": True}
    counted: Tensor
    even: Tensor

    class Options(TermOptions):
        weight: NonNegative = Field(0.1, description="the paper's lambda")
        k: int = Field(5, ge=1, le=MAX_NEIGHBORS, description="neighbours, the sample included")
        semantic: NonNegative = Field(1.0, description="weight of the semantic level; 0 drops it")
        instance: NonNegative = Field(30.0, description="weight of the instance level; 0 drops it")
        temperature: Positive = Field(0.1, description="of the instance level")
        cautious: bool = Field(False, description="on an uneven target, drop the instance level and rare classes")
        weighted: bool = Field(True, description="weight neighbours by their certainty")
        view: Literal["strong", "weak"] = Field("strong", description="compared with the neighbours: strong or weak")

        @model_validator(mode="after")
        def _has_a_level(self) -> Self:
            if not (self.semantic or self.instance):
                raise ValueError("with both levels at 0, ncl does nothing")
            return self

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.views = Views.STRONG_TARGET if options.view == "strong" else Views.WEAK_TARGET
        self.source_z = Bank(context.source_images if options.instance else 0, EMBEDDING)
        self.target_z = Bank(context.target_images, EMBEDDING)
        self.target_p = Bank(context.target_images, context.classes)
        self.register_buffer("counted", torch.ones(context.classes))
        self.register_buffer("even", torch.ones(()))

    def begin(self, survey: Survey) -> None:
        self.target_z.fill(survey.target().z)
        self.target_p.fill(survey.target().p)
        if self.options.instance:
            self.source_z.fill(survey.source_z())
        confidence, predictions = (each.cpu() for each in survey.target().p.max(1))
        classes = self.context.classes
        if self.options.cautious and confidence.mean() >= SURE and is_uneven(predictions.numpy(), classes):
            # Either level would fill an all but empty class by splitting a large one.
            self.counted.copy_(predictions.bincount(minlength=classes) >= RARE * len(predictions) / classes)
            self.even.zero_()

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        options, context = self.options, self.context
        weak_z = normalize(outputs.weak.z.detach(), dim=1)
        self.target_z.write(outputs.target_index, weak_z)
        self.target_p.write(outputs.target_index, outputs.weak.p)

        nearest = context.search(weak_z, self.target_z.rows, min(options.k, context.target_images))
        z, p = self.target_z.rows[nearest], self.target_p.rows[nearest]
        if options.weighted:
            weights = neighbor_weights(p)[..., None]
            z, p = weights * z, weights * p

        view = outputs.views[self.streams[-1].name]
        values = {}
        if options.semantic:
            counted_p = (view.logits + self.counted.log()).softmax(1)
            values["semantic"] = options.semantic * cross_correlation(counted_p, p.mean(1))
        if options.instance:
            self.source_z.write(outputs.source_index, normalize(outputs.source.z, dim=1))
            off_diagonal = min(context.classes, context.batch_size) - 1
            level = instance_correlation(
                view.z, z.mean(1), self.source_z.rows, options.temperature, off_diagonal, sharded=context.processes > 1
            )
            values["instance"] = options.instance * level * self.even
        return values
