import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastuda.methods.streams import Outputs
from fastuda.methods.term import Context, Term
from fastuda.methods.terms.dann import AdversaryOptions
from fastuda.models.adversary import HIDDEN, reverse_gradient
from fastuda.models.network import EMBEDDING
from fastuda.runtime.sections import NonNegative, Positive


class MDD(Term, name="mdd"):
    """Margin disparity: no second head should agree with the first on the source yet differ on the target."""

    class Options(AdversaryOptions):
        reversal: NonNegative = Field(0.1, description="strength that the gradient reversal rises to")
        margin: Positive = Field(4.0, description="weight of the source's part")

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.rival = nn.Sequential(nn.Linear(EMBEDDING, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, context.classes))

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        z = reverse_gradient(torch.cat([outputs.source.z, outputs.weak.z]), outputs.progress, self.options.reversal)
        source, target = self.rival(z).chunk(2)
        others = target.scatter(1, outputs.weak.logits.argmax(1, keepdim=True), -torch.inf)
        return {
            "source": self.options.margin * cross_entropy(source, outputs.source.logits.argmax(1)),
            "target": (target.logsumexp(1) - others.logsumexp(1)).mean(),  # -log(1 - p_y), without cancelling
        }
