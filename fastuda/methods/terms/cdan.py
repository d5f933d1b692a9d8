import torch
from pydantic import Field
from torch import Tensor

from fastuda.losses.plain import certainty_weights
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Context, Term
from fastuda.methods.terms.dann import AdversaryOptions, domain_losses
from fastuda.models.adversary import discriminator, reverse_gradient
from fastuda.models.network import EMBEDDING

MAX_OUTER = 4096
PROJECTED = 1024


class CDAN(Term, name="cdan"):
    """Adversarial alignment of the embedding and the prediction together."""

    includes = ("dann",)
    z_projection: Tensor
    p_projection: Tensor

    class Options(AdversaryOptions):
        entropy: bool = Field(False, description="weight samples by their certainty")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.projected = EMBEDDING * context.classes > MAX_OUTER
        self.discriminator = discriminator(PROJECTED if self.projected else EMBEDDING * context.classes)
        if self.projected:
            self.register_buffer("z_projection", torch.randn(EMBEDDING, PROJECTED) / PROJECTED**0.5)
            self.register_buffer("p_projection", torch.randn(context.classes, PROJECTED))

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        z = reverse_gradient(torch.cat([outputs.source.z, outputs.weak.z]), outputs.progress, self.options.reversal)
        p = torch.cat([outputs.source.p, outputs.weak.p]).detach()
        if self.projected:
            joint = (z @ self.z_projection) * (p @ self.p_projection)
        else:
            joint = (p[:, :, None] * z[:, None]).flatten(1)
        losses = domain_losses(self.discriminator(joint))
        if self.options.entropy:
            weights = certainty_weights(p).view(2, -1)
            losses = losses * weights / weights.mean(1, keepdim=True)
        return {"domain": losses.mean()}
