"""NCL's instance level, streamed over tiles of the source bank. Derivation: kernels/instance_correlation.md.

The bank is read once in each direction. Between the two, only the 2B x N cosines are kept. Side 0 is the strong view
and side 1 the neighbours; arrays that cover both hold side 0's rows first. Sharded, `bank` is this process's rows of
a bank of `1 / per_row`, and the sums along the bank run over all processes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels import shards
from fastuda.kernels.tiles import MIN_NORM, add_product, floats, fuse_arithmetic, load_tile, span, store_tile

ROWS = tl.constexpr(32)  # of one side, in a tile
COLUMNS = tl.constexpr(64)  # bank rows in a tile
FEATURES = tl.constexpr(32)
GRADIENT_FEATURES = tl.constexpr(128)
PARTS = tl.constexpr(32)  # partial sums added at a time
# About two programs for each of an H100's 132 multiprocessors.
PROGRAMS = 256
# More cosines than this are kept as 16-bit fixed point. The rounding is unbiased, and below 1.6e-5.
MAX_FP32_COSINES = 5_000_000
STEPS = tl.constexpr(32767.0)
LOWEST = tl.constexpr(-1e30)


@fuse_arithmetic
@triton.jit
def _unit_rows(
    strong: tl.tensor, neighbors: tl.tensor, units: tl.tensor, inverse_lengths: tl.tensor, batch: int, width: int,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, features = tl.program_id(0), tl.arange(0, WIDTH)
    place, inside = row % batch * width + features, features < width
    # A branch, since Triton 3.9's interpreter cannot join a scalar comparison to a mask.
    if row < batch:
        z = tl.load(strong + place, inside, 0).to(tl.float32)
    else:
        z = tl.load(neighbors + place, inside, 0).to(tl.float32)
    inverse_length = 1 / tl.maximum(tl.sqrt(tl.sum(z * z)), MIN_NORM)
    tl.store(units + row * width + features, z * inverse_length, inside)
    tl.store(inverse_lengths + row, inverse_length)


@fuse_arithmetic
@triton.jit
def _cosines(
    units: tl.tensor, bank: tl.tensor, cosines: tl.tensor, bank_scales: tl.tensor, tile_sums: tl.tensor, batch: int,
    count: int, padded: int, width: int, sharpness: float, ROW_TILES: tl.constexpr, FEATURE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that share a tile of the bank are neighbours, so they find it in the L2 cache.
    tile = tl.program_id(0) // ROW_TILES
    rows, columns = span(tl.program_id(0) % ROW_TILES, 2 * ROWS), span(tile, COLUMNS)
    products = tl.zeros((2 * ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((COLUMNS, FEATURES), tl.float32)
    for step in range(FEATURE_TILES):
        sources = load_tile(bank, columns, span(step, FEATURES), count, width)
        products = add_product(
            products, load_tile(units, rows, span(step, FEATURES), 2 * batch, width), tl.trans(sources)
        )
        squares += sources * sources
    scales = 1 / tl.maximum(tl.sqrt(tl.sum(squares, 1)), MIN_NORM)
    tl.store(bank_scales + columns, scales)
    kept = products * scales[None, :]
    if cosines.dtype.element_ty == tl.int16:
        kept = tl.floor(kept * STEPS + 0.5)
    store_tile(cosines, rows, columns, 2 * batch, padded, kept)

    scores = tl.where(columns[None, :] < count, kept * _score_unit(cosines, sharpness), LOWEST)
    top = tl.max(scores, 1)
    log_sum = top + tl.log(tl.sum(tl.exp(scores - top[:, None]), 1))
    tl.store(tile_sums + rows.to(tl.int64) * (padded // COLUMNS) + tile, log_sum, rows < 2 * batch)


@triton.jit
def _score_unit(cosines: tl.tensor, sharpness: float) -> tl.tensor:
    return sharpness / STEPS if cosines.dtype.element_ty == tl.int16 else sharpness


@fuse_arithmetic
@triton.jit
def _log_sums(tile_sums: tl.tensor, log_sums: tl.tensor, tiles: int, SIZE: tl.constexpr, TRIPS: tl.constexpr) -> None:
    row = tile_sums + tl.program_id(0).to(tl.int64) * tiles
    tops = tl.full((SIZE,), LOWEST, tl.float32)
    for trip in range(TRIPS):
        tops = tl.maximum(tops, tl.load(row + span(trip, SIZE), span(trip, SIZE) < tiles, LOWEST))
    top = tl.max(tops)
    total = tl.zeros((SIZE,), tl.float32)
    for trip in range(TRIPS):
        total += tl.exp(tl.load(row + span(trip, SIZE), span(trip, SIZE) < tiles, LOWEST) - top)
    tl.store(log_sums + tl.program_id(0), top + tl.log(tl.sum(total)))


@triton.jit
def _log_p(
    cosines: tl.tensor, log_sums: tl.tensor, side: int, rows: tl.tensor, columns: tl.tensor, batch: int, padded: int,
    sharpness: float,
) -> tl.tensor:  # fmt: skip
    """A tile of one side's log-softmax. Rows past the batch are LOWEST; columns past the bank are the caller's care."""
    inside, rows = rows < batch, side * batch + rows
    kept = tl.load(cosines + rows[:, None].to(tl.int64) * padded + columns[None, :], inside[:, None], 0)
    return kept.to(tl.float32) * _score_unit(cosines, sharpness) - tl.load(log_sums + rows, inside, -LOWEST)[:, None]


@triton.jit
def _unit_columns(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, side: int, rows: tl.tensor, columns: tl.tensor,
    batch: int, padded: int, sharpness: float,
) -> tl.tensor:  # fmt: skip
    """A tile of A or D, with zeros past the batch and past the bank."""
    log_p = _log_p(cosines, log_sums, side, rows, columns, batch, padded, sharpness)
    return tl.exp(log_p - tl.load(log_lengths + side * padded + columns)[None, :])


@fuse_arithmetic
@triton.jit
def _diagonal(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, diagonal: tl.tensor, loss_parts: tl.tensor,
    batch: int, count: int, padded: int, sharpness: float, per_row: float, per_pair: float, ROW_TILES: tl.constexpr,
) -> None:  # fmt: skip
    columns = span(tl.program_id(0), COLUMNS)
    a_top = tl.full((COLUMNS,), LOWEST, tl.float32)
    d_top = tl.full((COLUMNS,), LOWEST, tl.float32)
    a_squares = tl.zeros((COLUMNS,), tl.float32)
    d_squares = tl.zeros((COLUMNS,), tl.float32)
    cross = tl.zeros((COLUMNS,), tl.float32)
    for tile in range(ROW_TILES):
        log_a = _log_p(cosines, log_sums, 0, span(tile, ROWS), columns, batch, padded, sharpness)
        log_d = _log_p(cosines, log_sums, 1, span(tile, ROWS), columns, batch, padded, sharpness)
        a_new, d_new = tl.maximum(a_top, tl.max(log_a, 0)), tl.maximum(d_top, tl.max(log_d, 0))
        a_decay, d_decay = tl.exp(a_top - a_new), tl.exp(d_top - d_new)
        a, d = tl.exp(log_a - a_new[None, :]), tl.exp(log_d - d_new[None, :])
        a_squares = a_squares * a_decay * a_decay + tl.sum(a * a, 0)
        d_squares = d_squares * d_decay * d_decay + tl.sum(d * d, 0)
        cross = cross * a_decay * d_decay + tl.sum(a * d, 0)
        a_top, d_top = a_new, d_new
    real = columns < count
    tl.store(log_lengths + columns, tl.where(real, a_top + 0.5 * tl.log(a_squares), -LOWEST))
    tl.store(log_lengths + padded + columns, tl.where(real, d_top + 0.5 * tl.log(d_squares), -LOWEST))
    c = cross * tl.rsqrt(a_squares * d_squares)
    tl.store(diagonal + columns, c)
    tl.store(loss_parts + tl.program_id(0), tl.sum(tl.where(real, per_row * (1 - c) * (1 - c) - per_pair * c * c, 0.0)))


@fuse_arithmetic
@triton.jit
def _gram_parts(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, parts: tl.tensor, batch: int, padded: int,
    sharpness: float, ROW_TILES: tl.constexpr, TRIPS: tl.constexpr,
) -> None:  # fmt: skip
    first, second = span(tl.program_id(0) // ROW_TILES, ROWS), span(tl.program_id(0) % ROW_TILES, ROWS)
    part, side = tl.program_id(1), tl.program_id(2)
    gram = tl.zeros((ROWS, ROWS), tl.float32)
    for trip in range(TRIPS):
        columns, live = _my_columns(part * TRIPS + trip, padded)
        left = _unit_columns(cosines, log_sums, log_lengths, side, first, columns, batch, padded, sharpness)
        right = left
        if ROW_TILES > 1:
            right = _unit_columns(cosines, log_sums, log_lengths, side, second, columns, batch, padded, sharpness)
        gram = add_product(gram, left * live, tl.trans(right))
    store_tile(
        parts + (side * tl.num_programs(1) + part).to(tl.int64) * batch * batch, first, second, batch, batch, gram
    )


@triton.jit
def _my_columns(tile: tl.tensor, padded: int) -> tl.tensor:
    """A tile's columns and 1; or, for a trip past the end, the last tile's and 0."""
    tiles = padded // COLUMNS
    return span(tl.minimum(tile, tiles - 1), COLUMNS), tl.where(tile < tiles, 1.0, 0.0)


@triton.jit
def _add_parts(parts: tl.tensor, places: tl.tensor, count: int, size: int, TRIPS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((PARTS, places.shape[0]), tl.float32)
    for trip in range(TRIPS):
        total += load_tile(parts, span(trip, PARTS), places, count, size)
    return tl.sum(total, 0)


@fuse_arithmetic
@triton.jit
def _grams(
    parts: tl.tensor,
    grams: tl.tensor,
    loss_parts: tl.tensor,
    count: int,
    size: int,
    per_pair: float,
    TRIPS: tl.constexpr,
) -> None:
    places = span(tl.program_id(0), COLUMNS)
    a = _add_parts(parts, places, count, size, TRIPS)
    d = _add_parts(parts + count * size, places, count, size, TRIPS)
    tl.store(grams + places, a, places < size)
    tl.store(grams + size + places, d, places < size)
    tl.store(loss_parts + tl.program_id(0), per_pair * tl.sum(a * d))


@triton.jit
def _pull(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, diagonal: tl.tensor, grams: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, batch: int, padded: int, sharpness: float, per_row: float, per_pair: float,
    SIDE: tl.constexpr, ROW_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of this side's unit columns, and the loss's gradient by them."""
    own = _unit_columns(cosines, log_sums, log_lengths, SIDE, rows, columns, batch, padded, sharpness)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(ROW_TILES):
        inner, block = span(tile, ROWS), own
        if ROW_TILES > 1:
            block = _unit_columns(cosines, log_sums, log_lengths, SIDE, inner, columns, batch, padded, sharpness)
        mixed = add_product(mixed, load_tile(grams + (1 - SIDE) * batch * batch, rows, inner, batch, batch), block)
    other = _unit_columns(cosines, log_sums, log_lengths, 1 - SIDE, rows, columns, batch, padded, sharpness)
    c = tl.load(diagonal + columns)[None, :]
    return own, 2 * (per_pair * mixed - (per_row * (1 - c) + per_pair * c) * other)


@fuse_arithmetic
@triton.jit
def _projections(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, diagonal: tl.tensor, grams: tl.tensor,
    along: tl.tensor, row_parts: tl.tensor, batch: int, padded: int, sharpness: float, per_row: float, per_pair: float,
    SIDE: tl.constexpr, ROW_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """The two sums that the column scaling and the softmax subtract from the gradient."""
    columns = span(tl.program_id(0), COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for tile in range(ROW_TILES):
        own, pull = _pull(
            cosines, log_sums, log_lengths, diagonal, grams, span(tile, ROWS), columns, batch, padded,
            sharpness, per_row, per_pair, SIDE, ROW_TILES,
        )  # fmt: skip
        total += tl.sum(own * pull, 0)
    tl.store(along + columns, total)
    for tile in range(ROW_TILES):
        rows = span(tile, ROWS)
        own, pull = _pull(
            cosines, log_sums, log_lengths, diagonal, grams, rows, columns, batch, padded,
            sharpness, per_row, per_pair, SIDE, ROW_TILES,
        )  # fmt: skip
        place = rows.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        tl.store(row_parts + place, tl.sum(own * (pull - own * total[None, :]), 1), rows < batch)


@fuse_arithmetic
@triton.jit
def _gradient_parts(
    cosines: tl.tensor, log_sums: tl.tensor, log_lengths: tl.tensor, diagonal: tl.tensor, grams: tl.tensor,
    along: tl.tensor, row_sums: tl.tensor, bank: tl.tensor, bank_scales: tl.tensor, parts: tl.tensor, width: int,
    count: int, batch: int, padded: int, sharpness: float, per_row: float, per_pair: float,
    SIDE: tl.constexpr, ROW_TILES: tl.constexpr, TRIPS: tl.constexpr,
) -> None:  # fmt: skip
    rows, features, part = span(tl.program_id(0), ROWS), span(tl.program_id(1), GRADIENT_FEATURES), tl.program_id(2)
    row_sum = tl.load(row_sums + rows, rows < batch, 0)[:, None]
    total = tl.zeros((GRADIENT_FEATURES, ROWS), tl.float32)
    for trip in tl.range(TRIPS, disable_licm=ROW_TILES > 1):  # hoisted tiles would spill registers
        columns, live = _my_columns(part * TRIPS + trip, padded)
        own, pull = _pull(
            cosines, log_sums, log_lengths, diagonal, grams, rows, columns, batch, padded,
            sharpness, per_row, per_pair, SIDE, ROW_TILES,
        )  # fmt: skip
        lengths = tl.exp(tl.where(columns < count, tl.load(log_lengths + SIDE * padded + columns), 0.0))
        by_score = own * (pull - own * tl.load(along + columns)[None, :] - lengths[None, :] * row_sum)
        by_product = by_score * (tl.load(bank_scales + columns) * live)[None, :]
        # Transposed, so that the product is tall enough for Hopper's warp-group instructions.
        total = add_product(total, tl.trans(load_tile(bank, columns, features, count, width)), tl.trans(by_product))
    store_tile(parts + part.to(tl.int64) * batch * width, rows, features, batch, width, tl.trans(total))


@fuse_arithmetic
@triton.jit
def _gradient(
    gradient: tl.tensor, upstream: tl.tensor, parts: tl.tensor, units: tl.tensor, inverse_lengths: tl.tensor,
    count: int, batch: int, width: int, sharpness: float, SIDE: tl.constexpr, WIDTH: tl.constexpr, TRIPS: tl.constexpr,
) -> None:  # fmt: skip
    row, features = tl.program_id(0), tl.arange(0, WIDTH)
    inside = features < width
    by_unit = _add_parts(parts, tl.where(inside, row * width + features, batch * width), count, batch * width, TRIPS)
    unit = tl.load(units + (SIDE * batch + row) * width + features, inside, 0)
    scale = tl.load(upstream) * sharpness * tl.load(inverse_lengths + SIDE * batch + row)
    tl.store(gradient + row * width + features, (by_unit - unit * tl.sum(by_unit * unit)) * scale, inside)


def _split(tiles: int, others: int) -> tuple[int, int]:
    """Programs along the bank, and the tiles that each takes, when the grid's other axes have `others` programs."""
    trips = triton.cdiv(tiles, max(1, PROGRAMS // others))
    return triton.cdiv(tiles, trips), trips


def allocate(strong: Tensor, neighbors: Tensor, bank: Tensor) -> list[Tensor]:
    """In the order that `forward` names them. The bank's axis is padded to whole tiles."""
    (batch, width), padded = strong.shape, (bank.shape[0] + COLUMNS.value - 1) // COLUMNS.value * COLUMNS.value
    kept = torch.float32 if 2 * batch * padded <= MAX_FP32_COSINES else torch.int16
    shapes = [(2 * batch,), (2, padded), (padded,), (2, batch, batch), (2 * batch, width), (2 * batch,), (padded,)]
    return [bank.new_empty((2 * batch, padded), dtype=kept), *(floats(bank, *shape) for shape in shapes)]


def forward(
    strong: Tensor, neighbors: Tensor, bank: Tensor, loss: Tensor, cosines: Tensor, log_sums: Tensor,
    log_lengths: Tensor, diagonal: Tensor, grams: Tensor, units: Tensor, inverse_lengths: Tensor, bank_scales: Tensor,
    sharpness: float, per_row: float, per_pair: float, sharded: float,
) -> None:  # fmt: skip
    (batch, width), count, padded = strong.shape, len(bank), len(diagonal)
    row_tiles, tiles = triton.cdiv(batch, ROWS.value), padded // COLUMNS.value
    _unit_rows[2 * batch,](strong, neighbors, units, inverse_lengths, batch, width, triton.next_power_of_2(width))

    tile_sums = floats(bank, 2 * batch, tiles)
    shape = (batch, count, padded, width, sharpness, row_tiles, triton.cdiv(width, FEATURES.value))
    _cosines[tiles * row_tiles,](units, bank, cosines, bank_scales, tile_sums, *shape)
    _log_sums[2 * batch,](tile_sums, log_sums, tiles, 1024, triton.cdiv(tiles, 1024))
    if sharded:
        log_sums.copy_(shards.log_total(log_sums))

    gram_tiles = triton.cdiv(batch * batch, COLUMNS.value)
    loss_parts, tables = floats(bank, gram_tiles + tiles), (cosines, log_sums, log_lengths)
    sizes = (batch, count, padded, sharpness, per_row, per_pair, row_tiles)
    _diagonal[tiles,](*tables, diagonal, loss_parts[gram_tiles:], *sizes)

    programs, trips = _split(tiles, row_tiles**2)
    parts = floats(bank, 2, programs, batch, batch)
    _gram_parts[row_tiles**2, programs, 2](*tables, parts, batch, padded, sharpness, row_tiles, trips)
    _grams[gram_tiles,](parts, grams, loss_parts, programs, batch * batch, per_pair, triton.cdiv(programs, PARTS.value))
    if sharded:  # the product of the Gram matrices must wait for their totals
        totals = shards.total(torch.cat([grams.flatten(), loss_parts[gram_tiles:].sum(0, keepdim=True)]))
        grams.copy_(totals[:-1].view_as(grams))
        torch.add(totals[-1], (grams[0] * grams[1]).sum(), alpha=per_pair, out=loss)
    else:
        torch.sum(loss_parts, 0, out=loss)


def backward(
    gradient: Tensor, upstream: Tensor, side: int, strong: Tensor, neighbors: Tensor, bank: Tensor, cosines: Tensor,
    log_sums: Tensor, log_lengths: Tensor, diagonal: Tensor, grams: Tensor, units: Tensor, inverse_lengths: Tensor,
    bank_scales: Tensor, sharpness: float, per_row: float, per_pair: float, sharded: float,
) -> None:  # fmt: skip
    (batch, width), padded = strong.shape, len(diagonal)
    row_tiles, tiles = triton.cdiv(batch, ROWS.value), padded // COLUMNS.value
    along, row_parts = floats(bank, padded), floats(bank, batch, tiles)
    tables = (cosines, log_sums, log_lengths, diagonal, grams, along)
    sizes = (batch, padded, sharpness, per_row, per_pair, side, row_tiles)
    # A loop over the batch needs the registers that prefetching would take.
    stages = 2 if row_tiles == 1 else 1
    _projections[tiles,](*tables, row_parts, *sizes, num_warps=8, num_stages=stages)

    feature_tiles = triton.cdiv(width, GRADIENT_FEATURES.value)
    programs, trips = _split(tiles, row_tiles * feature_tiles)
    parts, grid = floats(bank, programs, batch, width), (row_tiles, feature_tiles, programs)
    row_sums = shards.total(row_parts.sum(1)) if sharded else row_parts.sum(1)
    _gradient_parts[grid](
        *tables, row_sums, bank, bank_scales, parts, width, len(bank), *sizes, trips, num_warps=8, num_stages=stages
    )
    if sharded:
        parts, programs = shards.total(parts.sum(0)), 1
    shape = (side, triton.next_power_of_2(width), triton.cdiv(programs, PARTS.value))
    _gradient[batch,](
        gradient, upstream, parts, units, inverse_lengths, programs, batch, width, sharpness, *shape, num_warps=8
    )
