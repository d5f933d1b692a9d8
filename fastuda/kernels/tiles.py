"""Pieces that the kernels share.

The bounds of `for` loops are compile-time constants throughout: Triton 3.6's interpreter takes no others. `while` loops
take any, but are not pipelined.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels import limits

TINY = tl.constexpr(limits.TINY)
MIN_NORM = tl.constexpr(limits.MIN_NORM)

# Every kernel asks for fused multiply-adds, which are faster and round once. Triton's own default changes in 3.10.
fuse_arithmetic = triton.heuristics({"enable_fp_fusion": lambda arguments: True})


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def row_tiling(batch: int, classes: int) -> dict[str, Any]:
    """Launch settings for kernels that hold whole rows of logits."""
    width = triton.next_power_of_2(classes)
    rows = min(max(1, 1024 // width), triton.next_power_of_2(batch))
    return {"ROWS": rows, "WIDTH": width, "num_warps": min(max(4, width // 256), 32)}


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE) + tile * SIZE


@triton.jit
def load_tile(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: int, width: int) -> tl.tensor:
    """A tile of a row-major matrix in fp32, with zeros outside it."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], inside, 0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: int, width: int, tile: tl.tensor
) -> None:
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], tile, inside)


@triton.jit
def load_logits(logits: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: int, classes: int) -> tl.tensor:
    """Rows of logits, less their maximum, with minus infinity past the last class."""
    tile = tl.where(columns[None, :] < classes, load_tile(logits, rows, columns, batch, classes), -float("inf"))
    return tile - tl.max(tile, 1)[:, None]


@triton.jit
def softmax(shifted: tl.tensor) -> tl.tensor:
    powers = tl.exp(shifted)
    return powers / tl.sum(powers, 1)[:, None]


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three TF32 products give fp32's accuracy on the tensor cores."""
    return tl.dot(left, right, total, input_precision="tf32x3")
