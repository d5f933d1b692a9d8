"""FAISS against torch's search, for 5 neighbours. Run it with `python kernels/run.py knn`."""

from functools import partial

import torch
from harness import DEVICE, GPU, Benchmark, Forms

from fastuda.memory.search import SEARCHES
from fastuda.runtime.libraries import installed

SHAPES = [(batch, rows) for batch in (32, 1024) for rows in (55_388, 2817, 600_000)] + [(200, 33_525)]


def forms(batch: int, rows: int) -> Forms:
    queries, bank = torch.randn(batch, 256, device=DEVICE), torch.randn(rows, 256, device=DEVICE)
    names = ["faiss", "torch"] if GPU else ["torch", "faiss"]
    return {name: partial(SEARCHES[name], queries, bank, 5) for name in names if name == "torch" or installed(name)}


BENCHMARK = Benchmark("batch x bank rows", SHAPES, (8, 100), forms)
