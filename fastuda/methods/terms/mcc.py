from typing import ClassVar

from pydantic import Field
from torch import Tensor

from fastuda.losses import mcc
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term, TermOptions
from fastuda.runtime.sections import Positive


class MCC(Term, name="mcc"):
    """Minimum class confusion: target predictions should not mix pairs of classes."""

    # A frozen run's label smoothing already softens the predictions.
    frozen_defaults: ClassVar = {"temperature": 1.0}

    class Options(TermOptions):
        temperature: Positive = 2.5
        weighted: bool = Field(True, description="weight samples by their certainty")

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"confusion": mcc(outputs.weak.logits, self.options.temperature, weighted=self.options.weighted)}
