from torch import Tensor

from fastuda.losses.plain import entropy
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term


class EntropyMinimization(Term, name="entmin"):
    """Entropy minimisation: target predictions should be confident."""

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"entropy": entropy(outputs.weak.p).mean()}
