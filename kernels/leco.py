"""The microbenchmark of `leco`. Run it with `python kernels/run.py leco`."""

import torch
from harness import CLASS_SHAPES, DEVICE, Benchmark, Forms, loss_forms


def forms(batch: int, classes: int) -> Forms:
    return loss_forms("leco", *3 * torch.randn(2, batch, classes, device=DEVICE), 2.5)


BENCHMARK = Benchmark("batch x classes", CLASS_SHAPES, (8, 5), forms)
