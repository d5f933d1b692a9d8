"""The end of a ResNet block in bf16: BatchNorm, shortcut and ReLU. Run it with `python kernels/run.py batch_norm`."""

import torch
from harness import DEVICE, Benchmark, Forms, activations, gradient_forms
from torch import Tensor

from fastuda.kernels.batch_norm import residual_batch_norm


def forms(batch: int, channels: int, side: int) -> Forms:
    x, shortcut, upstream = (activations(batch, channels, side) for _ in range(3))
    norm = torch.nn.BatchNorm2d(channels, device=DEVICE)

    def plain(x: Tensor) -> Tensor:
        return norm(x).add_(shortcut).relu_()

    return gradient_forms(lambda x: residual_batch_norm(x, norm, shortcut)[0], plain, x, upstream=upstream)


# ResNet-50's four stages, then two shapes that were not used to choose the tiles.
SHAPES = [(96, 256, 56), (96, 512, 28), (96, 1024, 14), (96, 2048, 7), (36, 64, 75), (200, 160, 10)]
# Eager PyTorch rounds to bf16 before adding the shortcut, so a few of its ReLUs fall the other way.
BENCHMARK = Benchmark("batch x channels x side", SHAPES, (2, 64, 6), forms, tolerance=0.05)
