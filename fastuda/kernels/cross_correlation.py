"""`||cols(a)' cols(b) - I||^2 / K`. Derivation: kernels/cross_correlation.md."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels.tiles import TINY, add_product, floats, fuse_arithmetic, load_tile, span, store_tile

TILE = tl.constexpr(32)


@triton.jit
def _inverse_length(squares: tl.tensor) -> tl.tensor:
    total = tl.sum(squares, 0)
    return tl.where(total <= TINY, 0.0, tl.rsqrt(tl.maximum(total, TINY)))


@fuse_arithmetic
@triton.jit
def _correlate(
    a: tl.tensor, b: tl.tensor, parts: tl.tensor, correlation: tl.tensor, scales: tl.tensor,
    batch: int, classes: int, BATCH_TILES: tl.constexpr,
) -> None:  # fmt: skip
    i, j = span(tl.program_id(0), TILE), span(tl.program_id(1), TILE)
    product = tl.zeros((TILE, TILE), tl.float32)
    a_squares = tl.zeros((TILE, TILE), tl.float32)
    b_squares = tl.zeros((TILE, TILE), tl.float32)
    for tile in range(BATCH_TILES):
        a_tile = load_tile(a, span(tile, TILE), i, batch, classes)
        b_tile = load_tile(b, span(tile, TILE), j, batch, classes)
        product = add_product(product, tl.trans(a_tile), b_tile)
        a_squares += a_tile * a_tile
        b_squares += b_tile * b_tile
    a_scale, b_scale = _inverse_length(a_squares), _inverse_length(b_squares)
    c = product * a_scale[:, None] * b_scale[None, :]
    store_tile(correlation, i, j, classes, classes, c)
    if tl.program_id(0) == tl.program_id(1):
        tl.store(scales + i, a_scale, i < classes)
        tl.store(scales + classes + j, b_scale, j < classes)
    error = c - tl.where((i[:, None] == j[None, :]) & (i[:, None] < classes), 1.0, 0.0)
    tl.store(parts + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(error * error) / classes)


@fuse_arithmetic
@triton.jit
def _differentiate(
    gradient: tl.tensor, upstream: tl.tensor, own: tl.tensor, other: tl.tensor, correlation: tl.tensor,
    scales: tl.tensor, batch: int, classes: int, SIDE: tl.constexpr, CLASS_TILES: tl.constexpr,
) -> None:  # fmt: skip
    rows, i = span(tl.program_id(0), TILE), span(tl.program_id(1), TILE)
    pull = tl.zeros((TILE, TILE), tl.float32)
    along = tl.zeros((TILE,), tl.float32)
    for tile in range(CLASS_TILES):
        j = span(tile, TILE)
        if SIDE == 0:
            c = tl.trans(load_tile(correlation, i, j, classes, classes))
        else:
            c = load_tile(correlation, j, i, classes, classes)
        error = c - tl.where(j[:, None] == i[None, :], 1.0, 0.0)
        other_scale = tl.load(scales + (1 - SIDE) * classes + j, j < classes, 0)
        pull = add_product(pull, load_tile(other, rows, j, batch, classes) * other_scale[None, :], error)
        along += tl.sum(c * error, 0)
    scale = tl.load(scales + SIDE * classes + i, i < classes, 0)[None, :]
    across = pull - load_tile(own, rows, i, batch, classes) * scale * along[None, :]
    store_tile(gradient, rows, i, batch, classes, across * scale * (2 * tl.load(upstream) / classes))


def allocate(a: Tensor, b: Tensor) -> list[Tensor]:
    """The correlation matrix, and the inverse lengths of both inputs' columns."""
    classes = a.shape[1]
    return [floats(a, classes, classes), floats(a, 2, classes)]


def forward(a: Tensor, b: Tensor, loss: Tensor, correlation: Tensor, scales: Tensor, _: float) -> None:
    batch, classes = a.shape
    tiles = triton.cdiv(classes, TILE.value)
    parts = loss if tiles == 1 else floats(a, tiles * tiles)
    _correlate[tiles, tiles](a, b, parts, correlation, scales, batch, classes, triton.cdiv(batch, TILE.value))
    if tiles > 1:
        torch.sum(parts, 0, out=loss)


def backward(
    gradient: Tensor, upstream: Tensor, side: int, a: Tensor, b: Tensor, correlation: Tensor, scales: Tensor, _: float
) -> None:
    batch, classes = a.shape
    own, other = (b, a) if side else (a, b)
    grid = (triton.cdiv(batch, TILE.value), triton.cdiv(classes, TILE.value))
    _differentiate[grid](
        gradient, upstream, own, other, correlation, scales, batch, classes, side, grid[1], num_warps=8, num_stages=1
    )
