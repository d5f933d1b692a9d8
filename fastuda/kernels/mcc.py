"""Minimum class confusion from two column sums. Derivation: kernels/mcc.md."""

import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels.tiles import (
    TINY,
    floats,
    fuse_arithmetic,
    load_logits,
    load_tile,
    row_tiling,
    softmax,
    span,
    store_tile,
)

# One program adds up the others' partial sums, so there are few.
MAX_PROGRAMS = 64


@triton.jit
def _predictions(
    logits: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: int, classes: int, sharpness: float, weighted: float
) -> tl.tensor:
    """The softened predictions, and the same times each row's weight."""
    p = softmax(load_logits(logits, rows, columns, batch, classes) * sharpness)
    weights = 1 + weighted * tl.exp(tl.sum(p * tl.log(tl.maximum(p, TINY)), 1))
    return p, p * tl.where(rows < batch, weights, 0.0)[:, None]


@fuse_arithmetic
@triton.jit
def _column_sums(
    logits: tl.tensor, masses: tl.tensor, diagonals: tl.tensor, batch: int, classes: int, sharpness: float,
    weighted: float, TRIPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, WIDTH)
    mass = tl.zeros((ROWS, WIDTH), tl.float32)
    diagonal = tl.zeros((ROWS, WIDTH), tl.float32)
    for trip in range(TRIPS):
        rows = span(tl.program_id(0) * TRIPS + trip, ROWS)
        p, weighted_p = _predictions(logits, rows, columns, batch, classes, sharpness, weighted)
        mass += weighted_p
        diagonal += weighted_p * p
    place = tl.program_id(0) * classes + columns
    tl.store(masses + place, tl.sum(mass, 0), columns < classes)
    tl.store(diagonals + place, tl.sum(diagonal, 0), columns < classes)


@fuse_arithmetic
@triton.jit
def _finish(
    loss: tl.tensor, sums: tl.tensor, masses: tl.tensor, diagonals: tl.tensor, programs: int, classes: int,
    PROGRAMS: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    parts = tl.arange(0, PROGRAMS)
    trace = tl.zeros((TILE,), tl.float32)
    for tile in range(TILES):
        columns = span(tile, TILE)
        inverse_mass = 1 / tl.maximum(tl.sum(load_tile(masses, parts, columns, programs, classes), 0), TINY)
        ratio = tl.sum(load_tile(diagonals, parts, columns, programs, classes), 0) * inverse_mass
        tl.store(sums + columns, inverse_mass, columns < classes)
        tl.store(sums + classes + columns, ratio, columns < classes)
        trace += ratio
    tl.store(loss, 1 - tl.sum(trace) / classes)


@fuse_arithmetic
@triton.jit
def _differentiate(
    gradient: tl.tensor, upstream: tl.tensor, logits: tl.tensor, sums: tl.tensor, batch: int, classes: int,
    sharpness: float, weighted: float, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = span(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    p, weighted_p = _predictions(logits, rows, columns, batch, classes, sharpness, weighted)
    inverse_mass = tl.load(sums + columns, columns < classes, 0)[None, :]
    ratio = tl.load(sums + classes + columns, columns < classes, 0)[None, :]
    by_log_p = weighted_p * inverse_mass * (ratio - 2 * p)
    by_logit = by_log_p - p * tl.sum(by_log_p, 1)[:, None]
    store_tile(gradient, rows, columns, batch, classes, by_logit * (tl.load(upstream) * sharpness / classes))


def allocate(logits: Tensor) -> list[Tensor]:
    """For each class, the inverse of its row's sum and its normalised diagonal entry."""
    return [floats(logits, 2, logits.shape[1])]


def forward(logits: Tensor, loss: Tensor, sums: Tensor, sharpness: float, weighted: float) -> None:
    batch, classes = logits.shape
    tiling = row_tiling(batch, classes)
    trips = triton.cdiv(batch, tiling["ROWS"] * MAX_PROGRAMS)
    programs = triton.cdiv(batch, tiling["ROWS"] * trips)
    masses, diagonals = floats(logits, programs, classes), floats(logits, programs, classes)
    _column_sums[programs,](logits, masses, diagonals, batch, classes, sharpness, weighted, trips, **tiling)
    height = triton.next_power_of_2(programs)
    tile = min(tiling["WIDTH"], 4096 // height)
    _finish[1,](loss, sums, masses, diagonals, programs, classes, height, tile, triton.cdiv(classes, tile), num_warps=8)


def backward(
    gradient: Tensor, upstream: Tensor, side: int, logits: Tensor, sums: Tensor, sharpness: float, weighted: float
) -> None:
    batch, classes = logits.shape
    tiling = row_tiling(batch, classes)
    grid = (triton.cdiv(batch, tiling["ROWS"]),)
    _differentiate[grid](gradient, upstream, logits, sums, batch, classes, sharpness, weighted, **tiling)
