"""A faster backbone for passes that need no gradient."""

from timm.models import ResNet
from torch import nn
from torch.fx.experimental.optimization import fuse


def folded(backbone: nn.Module) -> nn.Module:
    """A copy of a timm ResNet with each BatchNorm inside its convolution. Any other backbone is returned as it is."""
    return fuse(backbone.eval()) if type(backbone) is ResNet else backbone
