"""The microbenchmark of `cross_correlation`. Run it with `python kernels/run.py cross_correlation`."""

import torch
from harness import CLASS_SHAPES, DEVICE, Benchmark, Forms, loss_forms


def forms(batch: int, classes: int) -> Forms:
    return loss_forms("cross_correlation", *torch.randn(2, batch, classes, device=DEVICE).mul(3).softmax(2))


BENCHMARK = Benchmark("batch x classes", CLASS_SHAPES, (8, 5), forms)
