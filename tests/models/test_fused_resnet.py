from copy import deepcopy

import pytest
import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet

from fastuda.models.fused_resnet import FusedResNet, can_fuse


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
@pytest.mark.parametrize("training", [True, False])
def test_it_computes_what_the_resnet_does(kernel_device, block, training):
    torch.manual_seed(0)
    resnet = ResNet(block, (2, 1, 1, 1), num_classes=0, channels=(16, 16, 8, 8), zero_init_last=False)
    resnet.to(kernel_device, memory_format=torch.channels_last).train(training)
    exact = deepcopy(resnet).double()
    images = torch.randn(4, 3, 35, 20, device=kernel_device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = FusedResNet(resnet)(images), exact(images.double())
        upstream = torch.randn_like(found)
        found.backward(upstream)
    expected.backward(upstream.double())

    pairs = [(found, expected), *zip(resnet.buffers(), exact.buffers(), strict=True)]
    pairs += [(ours.grad, theirs.grad) for ours, theirs in zip(resnet.parameters(), exact.parameters(), strict=True)]
    assert all((ours - theirs).double().norm() <= 1e-3 * theirs.double().norm() for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("names", "fusable"),
    [
        ("resnet18 resnet50 resnet101 wide_resnet50_2 resnext50_32x4d", True),
        ("resnet50c resnet18d seresnet50 resnet50_gn resnetblur50 resnetrs50 resnetv2_50 res2net50_26w_4s", False),
    ],
)
def test_which_backbones_fuse(names, fusable):
    with torch.device("meta"):
        assert {can_fuse(timm.create_model(name, num_classes=0)) for name in names.split()} == {fusable}
