from typing import Literal

from pydantic import Field
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from fastuda.losses import leco
from fastuda.losses.plain import below_mean, confusion, entropy
from fastuda.methods.streams import Outputs, Views
from fastuda.methods.term import Term, TermOptions
from fastuda.runtime.sections import NonNegative, Positive


class LeCo(Term, name="leco"):
    """Smoothness: the less confused half of a batch should predict alike on weak and strong views."""

    views = Views.STRONG_TARGET

    class Options(TermOptions):
        weight: NonNegative = 3.5
        temperature: Positive = Field(2.5, description="of the gate")
        detach: bool = Field(True, description="no gradient through the weak view")
        gate: Literal["confusion", "entropy", "none"] = Field("confusion", description="confusion, entropy or none")
        distance: Literal["l2", "l1", "cosine", "supervise"] = Field("l2", description="l2, l1, cosine or supervise")

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        options = self.options
        weak = outputs.weak.logits.detach() if options.detach else outputs.weak.logits
        strong = outputs.strong.logits
        if (options.gate, options.distance) == ("confusion", "l2"):
            return {"consistency": leco(weak, strong, options.temperature)}

        distance = _distance(options.distance, weak, strong)
        if options.gate == "confusion":
            distance = distance * below_mean(confusion(weak, options.temperature))
        elif options.gate == "entropy":
            distance = distance * below_mean(entropy(weak.softmax(1)))
        return {"consistency": distance.mean()}


def _distance(kind: str, weak: Tensor, strong: Tensor) -> Tensor:
    if kind == "supervise":
        return cross_entropy(strong, weak.argmax(1), reduction="none")
    if kind == "cosine":
        return 1 - cosine_similarity(weak.softmax(1), strong.softmax(1))
    difference = weak.softmax(1) - strong.softmax(1)
    return (difference.abs() if kind == "l1" else difference.square()).sum(1)
