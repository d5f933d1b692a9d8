"""The microbenchmark of `mcc`. Run it with `python kernels/run.py mcc`."""

import torch
from harness import CLASS_SHAPES, DEVICE, Benchmark, Forms, loss_forms


def forms(batch: int, classes: int) -> Forms:
    return loss_forms("mcc", 3 * torch.randn(batch, classes, device=DEVICE), 2.5, True)


BENCHMARK = Benchmark("batch x classes", CLASS_SHAPES, (8, 5), forms)
