"""Exact k nearest rows by inner product, over a live bank."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fastuda.kernels.graphs import outside_graphs
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.libraries import install_command

# Queries, a bank and k to the positions of each query's nearest rows, nearest first. k is at most the bank's length.
Search = Callable[[Tensor, Tensor, int], Tensor]

# FAISS aborts the process above 2,048.
MAX_NEIGHBORS = 1024
FAISS_SCRATCH_BYTES = 256 * 2**20


def torch_search(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    return (queries @ bank.T).topk(k).indices


@cache
def _gpu_resources() -> Any:
    import faiss
    import faiss.contrib.torch_utils  # lets FAISS read tensors where they are, on torch's stream

    if not faiss.get_num_gpus():
        raise FastudaError(f"this FAISS has no GPU support; {install_command('faiss')}")
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(FAISS_SCRATCH_BYTES)
    return resources


def _search_into(found: Tensor, queries: Tensor, bank: Tensor) -> None:
    import faiss

    k, metric = found.shape[1], faiss.METRIC_INNER_PRODUCT
    if bank.is_cuda:
        resources = _gpu_resources()
        faiss.knn_gpu(resources, queries, bank, k, I=found, metric=metric, device=bank.device.index)
    else:
        found.copy_(torch.from_numpy(faiss.knn(queries.cpu().numpy(), bank.cpu().numpy(), k, metric=metric)[1]))


@torch.library.custom_op("fastuda::faiss_search", mutates_args=())
def _faiss_operator(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """An operator, so that `torch.compile` keeps the step in one graph around it."""
    found = torch.zeros((len(queries), k), dtype=torch.int64, device=bank.device)
    outside_graphs(partial(_search_into, found, queries.contiguous(), bank.contiguous()))
    return found.clamp_min(0)  # a NaN query gives -1


_faiss_operator.register_fake(lambda queries, bank, k: bank.new_empty((queries.shape[0], k), dtype=torch.int64))


def faiss_search(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    found: Tensor = _faiss_operator(queries.detach(), bank.detach(), k)
    return found


SEARCHES: dict[str, Search] = {"torch": torch_search, "faiss": faiss_search}
