"""Backbone -> Linear -> BatchNorm gives the embedding z; a weight-normalised classifier gives the logits."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from fastuda.runtime.devices import autocast

EMBEDDING = 256


class View(NamedTuple):
    """The head's outputs for a batch of images."""

    bottleneck: Tensor
    z: Tensor
    logits: Tensor

    @property
    def p(self) -> Tensor:
        return self.logits.softmax(1)

    def split(self, size: int) -> tuple["View", ...]:
        """Consecutive batches of `size` images."""
        starts = range(0, len(self.z), size)
        return tuple(View(*[tensor[start : start + size] for tensor in self]) for start in starts)


def make_classifier(classes: int) -> nn.Linear:
    return weight_norm(nn.Linear(EMBEDDING, classes))


class Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.width, self.classes, self.embedding = width, classes, EMBEDDING
        self.bottleneck = nn.Linear(width, EMBEDDING)
        self.norm = nn.BatchNorm1d(EMBEDDING)
        self.classifier = make_classifier(classes)

    def forward(self, features: Tensor) -> View:
        bottleneck = self.bottleneck(features.float())
        z = self.norm(bottleneck)
        return View(bottleneck, z, self.classifier(z))


class Network(nn.Module):
    """`head` is a `Head`, or one of those that are fitted in closed form."""

    def __init__(self, backbone: nn.Module, head: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> View:
        view: View = self.head(self.backbone(images))
        return view

    def encode(self, images: Tensor) -> Tensor:
        """The backbone's features, computed in the precision that `images` have."""
        with autocast(images.device, images.dtype):
            features: Tensor = self.backbone(images)
        return features

    def below_classifier(self) -> tuple[nn.Module, ...]:
        """The parts that lead to the embedding."""
        return self.backbone, self.head.bottleneck, self.head.norm
