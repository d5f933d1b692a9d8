"""The microbenchmark of `instance_correlation`. Run it with `python kernels/run.py instance_correlation`."""

import torch
from harness import DEVICE, Benchmark, Forms, loss_forms

SHAPES = [(batch, rows) for batch in (32, 128, 1024) for rows in (152_397, 2817, 600_000)]
SHAPES += [(36, 795), (200, 33_525), (77, 250_001)]  # not used to choose the tiles


def forms(batch: int, rows: int) -> Forms:
    z, noise = torch.randn(2, batch, 256, device=DEVICE)
    return loss_forms("instance_correlation", z, z + noise, torch.randn(rows, 256, device=DEVICE), 0.1, 30)


BENCHMARK = Benchmark("batch x bank rows", SHAPES, (8, 100), forms)
