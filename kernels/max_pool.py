"""A ResNet's max pool in bf16. Run it with `python kernels/run.py max_pool`."""

import torch
from harness import Benchmark, Forms, activations, gradient_forms

from fastuda.kernels.max_pool import max_pool


def forms(batch: int, channels: int, side: int) -> Forms:
    x, upstream = activations(batch, channels, side), activations(batch, channels, (side + 1) // 2)
    return gradient_forms(max_pool, torch.nn.MaxPool2d(3, 2, 1), x, upstream=upstream)


BENCHMARK = Benchmark("batch x channels x side", [(96, 64, 112), (36, 64, 150)], (2, 8, 6), forms)
