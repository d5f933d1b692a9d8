from typing import ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term, TermOptions
from fastuda.runtime.sections import Fraction


class PseudoLabels(Term, name="pl"):
    """Pseudo-labels: train on the target's confident predictions."""

    # A frozen run's label smoothing holds the source's confidence at about 0.9. Hard labels for the target alone would
    # reward telling the domains apart.
    frozen_defaults: ClassVar = {"threshold": 0.7, "smoothing": 0.1}

    class Options(TermOptions):
        threshold: Fraction = Field(0.9, description="confidence that a pseudo-label must pass")
        smoothing: Fraction = Field(0.0, description="label smoothing of the pseudo-labels")

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        confidence, labels = outputs.weak.p.detach().max(1)
        logits = outputs.views[self.streams[-1].name].logits
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=self.options.smoothing)
        return {"cross_entropy": (losses * (confidence > self.options.threshold)).mean()}
