from pydantic import Field
from torch import Tensor

from fastuda.losses.plain import nuclear_norm
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term, TermOptions


class BNM(Term, name="bnm"):
    """Batch nuclear-norm maximisation: target predictions should be confident and varied."""

    class Options(TermOptions):
        fast: bool = Field(False, description="column norms in place of the SVD, which a CUDA graph cannot hold")

        @property
        def capturable(self) -> bool:
            return self.fast

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"norm": -nuclear_norm(outputs.weak.p, self.options.fast)}
