"""A faster backbone for passes that need no gradient."""

from torch import nn
from torch.fx.experimental.optimization import fuse

from fastuda.models.fused_resnet import can_fuse


def folded(backbone: nn.Module) -> nn.Module:
    """A copy of a plain timm ResNet with each BatchNorm inside its convolution. Any other is returned as it is."""
    return fuse(backbone.eval()) if can_fuse(backbone) else backbone
