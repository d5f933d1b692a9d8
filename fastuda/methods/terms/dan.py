import torch
from torch import Tensor

from fastuda.losses.plain import gaussian_kernel, mean_discrepancy
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term

SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2)


class DAN(Term, name="dan"):
    """Maximum mean discrepancy: the domains' embeddings should have one distribution."""

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"discrepancy": mean_discrepancy(embedding_kernel(outputs))}


def embedding_kernel(outputs: Outputs) -> Tensor:
    return gaussian_kernel(torch.cat([outputs.source.z, outputs.weak.z]), SCALES)
