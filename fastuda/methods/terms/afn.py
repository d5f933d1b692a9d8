from typing import ClassVar

import torch
from torch import Tensor

from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term, TermOptions
from fastuda.runtime.sections import NonNegative


class AFN(Term, name="afn"):
    """Adaptive feature norm: both domains' features should grow a little longer at each step."""

    # With only the bottleneck left to grow, the full weight soon drowns what the source teaches it.
    frozen_defaults: ClassVar = {"weight": 0.005}

    class Options(TermOptions):
        weight: NonNegative = 0.05

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        # Before BatchNorm, which would undo the growth.
        lengths = torch.stack([outputs.source.bottleneck, outputs.weak.bottleneck]).norm(dim=2)
        return {"norm": (lengths - (lengths.detach() + 1)).square().mean(1).sum()}
