"""FAISS against torch's search, for 5 neighbours. Run it with `python kernels/run.py knn`."""

from functools import partial

import torch
from harness import DEVICE, Benchmark, Forms

from fastuda.backends import installed, pick_knn
from fastuda.memory.search import make_search

SHAPES = [(batch, rows) for batch in (32, 1024) for rows in (55_388, 2817, 600_000)] + [(200, 33_525)]


def forms(batch: int, rows: int) -> Forms:
    queries, bank = torch.randn(batch, 256, device=DEVICE), torch.randn(rows, 256, device=DEVICE)
    names = dict.fromkeys([pick_knn("auto", DEVICE.type), "torch", *(["faiss"] if installed("faiss") else [])])
    return {name: partial(make_search(name, DEVICE), queries, bank, 5) for name in names}


BENCHMARK = Benchmark("batch x bank rows", SHAPES, (8, 100), forms)
