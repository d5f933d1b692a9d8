"""Exact k nearest rows by inner product, over a live bank."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastuda.kernels.graphs import outside_graphs

# Queries, a bank and k to the positions of each query's nearest rows, nearest first. k is at most the bank's length.
Search = Callable[[Tensor, Tensor, int], Tensor]

# FAISS aborts the process above 2,048.
MAX_NEIGHBORS = 1024
FAISS_SCRATCH_BYTES = 256 * 2**20


def torch_search(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    return (queries @ bank.T).topk(k).indices


class FaissSearch:
    """On a GPU, FAISS reads the tensors where they are, on torch's stream."""

    def __init__(self, device: torch.device) -> None:
        import faiss

        self.faiss = faiss
        if device.type == "cuda":
            import faiss.contrib.torch_utils

            self.resources = faiss.StandardGpuResources()
            self.resources.setTempMemory(FAISS_SCRATCH_BYTES)

    @torch.compiler.disable
    def __call__(self, queries: Tensor, bank: Tensor, k: int) -> Tensor:
        queries = queries.detach().contiguous()
        found = torch.zeros((len(queries), k), dtype=torch.int64, device=bank.device)
        outside_graphs(partial(self._search, queries, bank, found))
        return found.clamp_min(0)  # a NaN query gives -1

    def _search(self, queries: Tensor, bank: Tensor, found: Tensor) -> None:
        k, metric = found.shape[1], self.faiss.METRIC_INNER_PRODUCT
        if bank.is_cuda:
            self.faiss.knn_gpu(self.resources, queries, bank, k, I=found, metric=metric, device=bank.device.index)
        else:
            found.copy_(torch.from_numpy(self.faiss.knn(queries.numpy(), bank.numpy(), k, metric=metric)[1]))


def make_search(name: str, device: torch.device) -> Search:
    return FaissSearch(device) if name == "faiss" else torch_search
