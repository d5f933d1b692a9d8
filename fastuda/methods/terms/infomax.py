from torch import Tensor

from fastuda.losses.plain import information
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term


class InformationMaximization(Term, name="infomax"):
    """Information maximisation: target predictions should be confident, and spread over the classes."""

    includes = ("entmin",)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"information": -information(outputs.weak.p)}
