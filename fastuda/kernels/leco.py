"""LeCo's gated distance between two views' predictions. Derivation: kernels/leco.md."""

import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels.tiles import floats, fuse_arithmetic, load_logits, row_tiling, softmax, span, store_tile

MAX_TILE = 1024


@fuse_arithmetic
@triton.jit
def _row_values(
    weak: tl.tensor, strong: tl.tensor, confusions: tl.tensor, distances: tl.tensor, batch: int, classes: int,
    sharpness: float, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    shifted = load_logits(weak, rows, columns, batch, classes)
    difference = softmax(shifted) - softmax(load_logits(strong, rows, columns, batch, classes))
    tl.store(distances + rows, tl.sum(difference * difference, 1), rows < batch)
    # 1 - sum(p^2) from all classes but the likeliest, which keeps its digits for confident rows.
    others = tl.where(columns[None, :] == tl.argmax(shifted, 1)[:, None], 0.0, tl.exp(shifted * sharpness))
    rest = tl.sum(others, 1)
    confusion = (rest * (2 + rest) - tl.sum(others * others, 1)) / ((1 + rest) * (1 + rest))
    tl.store(confusions + rows, confusion, rows < batch)


@fuse_arithmetic
@triton.jit
def _finish(
    loss: tl.tensor, gates: tl.tensor, confusions: tl.tensor, distances: tl.tensor, batch: int,
    TILE: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    # Centred on the first row, so that equal rows stay level with their mean despite rounding.
    first = tl.load(confusions)
    centred = tl.zeros((TILE,), tl.float32)
    for tile in range(TILES):
        rows = span(tile, TILE)
        centred += tl.where(rows < batch, tl.load(confusions + rows, rows < batch) - first, 0.0)
    mean = tl.sum(centred) / batch
    total = tl.zeros((TILE,), tl.float32)
    for tile in range(TILES):
        rows = span(tile, TILE)
        gate = tl.where(tl.load(confusions + rows, rows < batch, 0) - first < mean, 1.0, 0.0)
        tl.store(gates + rows, gate, rows < batch)
        total += gate * tl.load(distances + rows, rows < batch, 0)
    tl.store(loss, tl.sum(total) / batch)


@fuse_arithmetic
@triton.jit
def _differentiate(
    gradient: tl.tensor, upstream: tl.tensor, own: tl.tensor, other: tl.tensor, gates: tl.tensor, batch: int,
    classes: int, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    p = softmax(load_logits(own, rows, columns, batch, classes))
    by_log_p = p * (p - softmax(load_logits(other, rows, columns, batch, classes)))
    scale = tl.load(gates + rows, rows < batch, 0) * (2 * tl.load(upstream) / batch)
    store_tile(gradient, rows, columns, batch, classes, (by_log_p - p * tl.sum(by_log_p, 1)[:, None]) * scale[:, None])


def allocate(weak: Tensor, strong: Tensor) -> list[Tensor]:
    """Each row's gate."""
    return [floats(weak, weak.shape[0])]


def forward(weak: Tensor, strong: Tensor, loss: Tensor, gates: Tensor, sharpness: float) -> None:
    batch, classes = weak.shape
    tiling = row_tiling(batch, classes)
    confusions, distances = floats(weak, batch), floats(weak, batch)
    grid = (triton.cdiv(batch, tiling["ROWS"]),)
    _row_values[grid](weak, strong, confusions, distances, batch, classes, sharpness, **tiling)
    tile = min(triton.next_power_of_2(batch), MAX_TILE)
    _finish[1,](loss, gates, confusions, distances, batch, tile, triton.cdiv(batch, tile))


def backward(
    gradient: Tensor, upstream: Tensor, side: int, weak: Tensor, strong: Tensor, gates: Tensor, sharpness: float
) -> None:
    batch, classes = weak.shape
    tiling = row_tiling(batch, classes)
    own, other = (strong, weak) if side else (weak, strong)
    _differentiate[triton.cdiv(batch, tiling["ROWS"]),](gradient, upstream, own, other, gates, batch, classes, **tiling)
