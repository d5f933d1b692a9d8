"""A plain timm ResNet, with Triton kernels for all that lies between its convolutions."""

from typing import Any

from timm.layers import SelectAdaptivePool2d
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

PLAIN_PARTS = {
    *(ResNet, BasicBlock, Bottleneck, nn.Sequential, nn.Identity),
    *(nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, SelectAdaptivePool2d, nn.AdaptiveAvgPool2d, nn.Flatten),
}


def can_fuse(backbone: nn.Module) -> bool:
    """Whether a backbone, as timm builds it, has the original ResNet's stem and blocks: ResNeXts and wide ones too."""
    resnet: Any = backbone
    return (
        type(backbone) is ResNet
        and {type(module) for module in backbone.modules()} <= PLAIN_PARTS
        and (type(resnet.conv1), type(resnet.maxpool)) == (nn.Conv2d, nn.MaxPool2d)
        and not any(module._forward_hooks or module._forward_pre_hooks for module in backbone.modules())
        and all(block.downsample is None or len(block.downsample) == 2 for block in _blocks(resnet))
    )


def _blocks(resnet: Any) -> list[Any]:
    return [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]


class FusedResNet(nn.Module):
    """Computes what `resnet` does, on its own parameters and running statistics."""

    def __init__(self, resnet: nn.Module) -> None:
        super().__init__()
        self.resnet: Any = resnet

    def forward(self, images: Tensor) -> Tensor:
        from fastuda.kernels.batch_norm import batch_norm, residual_batch_norm
        from fastuda.kernels.max_pool import max_pool

        resnet = self.resnet
        x = shortcut = max_pool(batch_norm(resnet.conv1(images), resnet.bn1, relu=True))
        for block in _blocks(resnet):
            layers = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
            layers += [(block.conv3, block.bn3)] if isinstance(block, Bottleneck) else []
            for convolution, norm in layers[:-1]:
                x = batch_norm(convolution(x), norm, relu=True)
            if block.downsample:
                convolution, norm = block.downsample
                shortcut = batch_norm(convolution(shortcut), norm, relu=False)
            convolution, norm = layers[-1]
            x, shortcut = residual_batch_norm(convolution(x), norm, shortcut)
        features: Tensor = resnet.forward_head(x)
        return features
