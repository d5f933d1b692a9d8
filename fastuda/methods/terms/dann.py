import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from fastuda.methods.streams import Outputs
from fastuda.methods.term import Context, Term, TermOptions
from fastuda.models.adversary import discriminator, reverse_gradient
from fastuda.models.network import EMBEDDING
from fastuda.runtime.sections import NonNegative


class AdversaryOptions(TermOptions):
    reversal: NonNegative = Field(1.0, description="strength that the gradient reversal rises to")


class DANN(Term, name="dann"):
    """Adversarial alignment: a discriminator should not be able to tell the domains' embeddings apart."""

    Options = AdversaryOptions

    def __init__(self, options: AdversaryOptions, context: Context) -> None:
        super().__init__(options, context)
        self.discriminator = discriminator(EMBEDDING)

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        z = reverse_gradient(torch.cat([outputs.source.z, outputs.weak.z]), outputs.progress, self.options.reversal)
        return {"domain": domain_losses(self.discriminator(z)).mean()}


def domain_losses(logits: Tensor) -> Tensor:
    """Binary cross-entropies as 2 x B: the source's images are class 1, and the target's class 0."""
    source, target = logits.view(2, -1)
    return softplus(torch.stack([-source, target]))
