from typing import ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.config import Fraction
from fastuda.methods.term import Outputs, Term, TermOptions


class PseudoLabels(Term, name="pl"):
    """Pseudo-labels: train on the target's confident predictions."""

    # A frozen run's label smoothing holds confidence at about 0.9.
    frozen_defaults: ClassVar = {"threshold": 0.7}

    class Options(TermOptions):
        threshold: Fraction = Field(0.9, description="confidence that a pseudo-label must pass")

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        confidence, labels = outputs.weak.p.detach().max(1)
        losses = cross_entropy(outputs.views[self.views - 1].logits, labels, reduction="none")
        return {"cross_entropy": (losses * (confidence > self.options.threshold)).mean()}
