"""Sums over the processes, for a loss whose inputs and value every process has, and whose bank they share out.

Both operators are opaque to `torch.compile`, so they do not cut its graph.
"""

import torch
import torch.distributed as dist
from torch import Tensor


def own_rows(bank: Tensor) -> Tensor:
    rank, processes, count = dist.get_rank(), dist.get_world_size(), bank.shape[0]
    return bank[rank * count // processes : (rank + 1) * count // processes]


@torch.library.custom_op("fastuda::total", mutates_args=())
def total(part: Tensor) -> Tensor:
    """The sum of every process's part. Each part gets the sum's gradient."""
    result = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result)
    return result


@torch.library.custom_op("fastuda::common", mutates_args=())
def common(value: Tensor) -> Tensor:
    """A value that enters every process's part. Its gradient is the sum of theirs."""
    return value.clone(memory_format=torch.contiguous_format)


for operator in (total, common):
    operator.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
total.register_autograd(lambda ctx, upstream: upstream)
common.register_autograd(lambda ctx, upstream: total(upstream))


def log_total(logs: Tensor) -> Tensor:
    """`log(total(exp(logs)))`, without leaving the log domain."""
    rank, nothing = dist.get_rank(), torch.zeros_like(logs)
    every: Tensor = total(torch.stack([logs if each == rank else nothing for each in range(dist.get_world_size())]))
    return every.logsumexp(0)
