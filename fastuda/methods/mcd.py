"""Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.methods import SOURCE, WEAK, Context, Method, MethodOptions, Outputs, Stage, Survey, Update
from fastuda.models.network import make_classifier
from fastuda.runtime.sections import Count


class MCD(Method, name="mcd"):
    """Two classifiers learn to disagree on the target, and the embeddings learn to make them agree."""

    class Options(MethodOptions):
        repeat: Count = Field(4, description="updates of the embeddings in each step")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.second = make_classifier(context.classes)

    def stages(self) -> list[Stage]:
        network, end = self.context.network, self.context.steps
        on_source, classifiers = (self.source_loss, self.second_loss), (network.head.classifier, self.second)
        updates = (
            Update((SOURCE,), on_source),
            Update((SOURCE, WEAK), (*on_source, self.weighted(self.agreement)), changes=classifiers),
            Update((WEAK,), (self.weighted(self),), changes=network.below_classifier(), repeat=self.options.repeat),
        )
        return [
            self.warm_up(self.second_loss),
            Stage(self.adapting_steps, updates, adapts=True),
            Stage(range(end, end), refresh=self.merge),
        ]

    def second_loss(self, outputs: Outputs) -> dict[str, Tensor]:
        logits, smoothing = self.second(outputs.source.z), self.context.label_smoothing
        return {"mcd.source": cross_entropy(logits, outputs.source_labels, label_smoothing=smoothing)}

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"discrepancy": (outputs.weak.p - self.second(outputs.weak.z).softmax(1)).abs().mean()}

    def agreement(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"agreement": -self(outputs)["discrepancy"]}

    @torch.no_grad()
    def merge(self, survey: Survey) -> None:
        """Both classifiers are linear, so the mean of their logits is one classifier."""
        first = self.context.network.head.classifier
        first.weight = (first.weight + self.second.weight) / 2
        first.bias.lerp_(self.second.bias, 0.5)
