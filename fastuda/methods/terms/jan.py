import torch
from torch import Tensor

from fastuda.losses.plain import gaussian_kernel, mean_discrepancy
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term
from fastuda.methods.terms.dan import embedding_kernel


class JAN(Term, name="jan"):
    """Maximum mean discrepancy of the embedding and the prediction together."""

    includes = ("dan",)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        predictions = gaussian_kernel(torch.cat([outputs.source.p, outputs.weak.p]), (1,))
        return {"discrepancy": mean_discrepancy(embedding_kernel(outputs) * predictions)}
