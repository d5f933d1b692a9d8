from torch import Tensor

from fastuda.losses.plain import nuclear_norm
from fastuda.methods.streams import Outputs
from fastuda.methods.term import Term
from fastuda.methods.terms.dann import AdversaryOptions
from fastuda.models.adversary import reverse_gradient


class DALN(Term, name="daln"):
    """Adversarial alignment with the classifier as the critic, by the nuclear norms of its predictions."""

    class Options(AdversaryOptions):
        @property
        def capturable(self) -> bool:
            return False  # the SVD makes the host wait

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        def norm(z: Tensor) -> Tensor:
            p = self.context.network.head.classifier(reverse_gradient(z, outputs.progress, self.options.reversal))
            return nuclear_norm(p.softmax(1)) * min(p.shape) / len(p)

        return {"discrepancy": norm(outputs.weak.z) - norm(outputs.source.z)}
