import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fastuda.kernels.limits import TINY
from fastuda.memory.bank import Bank
from fastuda.memory.search import MAX_NEIGHBORS
from fastuda.methods.streams import Outputs
from fastuda.methods.survey import Survey
from fastuda.methods.term import Context, Term, TermOptions
from fastuda.models.network import EMBEDDING
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.sections import NonNegative


class ATDOC(Term, name="atdoc"):
    """A sample's neighbours vote on its pseudo-label."""

    class Options(TermOptions):
        weight: NonNegative = Field(0.2, description="reached at the last step, rising from 0")
        k: int = Field(5, ge=1, le=MAX_NEIGHBORS, description="neighbours, the sample excluded")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        if context.target_images < 2:
            raise FastudaError("atdoc needs at least two target images.")
        self.target_z = Bank(context.target_images, EMBEDDING)
        self.target_votes = Bank(context.target_images, context.classes)

    def begin(self, survey: Survey) -> None:
        self.target_z.fill(survey.target().z)
        self.target_votes.fill(self._votes(survey.target().p))

    def _votes(self, p: Tensor) -> Tensor:
        """Squared predictions, scaled so that each class has a mass of 1 in a batch."""
        return p.square() / (self.context.batch_size * p.square().mean(0)).clamp_min(TINY)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        z, k = normalize(outputs.weak.z.detach(), dim=1), min(self.options.k, self.context.target_images - 1)
        self.target_z.write(outputs.target_index, z)
        self.target_votes.write(outputs.target_index, self._votes(outputs.weak.p.detach()))

        nearest = self.context.search(z, self.target_z.rows, k + 1)
        others = nearest != outputs.target_index[:, None]
        voters = others & (others.cumsum(1) <= k)
        weights, labels = (self.target_votes.rows[nearest] * voters[..., None]).sum(1).max(1)
        losses = cross_entropy(outputs.weak.logits, labels, reduction="none")
        return {"cross_entropy": outputs.progress * torch.dot(weights, losses) / weights.sum().clamp_min(TINY)}
