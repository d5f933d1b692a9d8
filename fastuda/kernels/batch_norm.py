"""BatchNorm, a shortcut and ReLU in one operation. Derivation: kernels/batch_norm.md.

A channels_last activation is a matrix with a row a pixel. The loops are `while` loops, so that one compilation serves
every layer and batch size.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from fastuda.kernels.tiles import channels_last, floats, fuse_arithmetic, load_tile, span, store_tile

CHANNELS = tl.constexpr(64)
MAP_ROWS = tl.constexpr(32)  # of an elementwise pass
MAP_WARPS = 4
SUM_ROWS = tl.constexpr(32)
SUM_WARPS = 8
SUM_PROGRAMS = 1024
MOST_SPLITS = tl.constexpr(triton.next_power_of_2(SUM_PROGRAMS))


class Moments(NamedTuple):
    """What standardizes each channel: the batch's own statistics, or the running ones."""

    mean: Tensor
    variance: Tensor
    epsilon: float


@triton.jit
def _by_channel(values: tl.tensor, columns: tl.tensor, channels: int) -> tl.tensor:
    return tl.load(values + columns, columns < channels, 0).to(tl.float32)[None, :]


@triton.jit
def _my_tile(channels: int) -> tl.tensor:
    """This program's place along the rows, and its columns. Neighbouring programs read neighbouring memory."""
    column_tiles = tl.cdiv(channels, CHANNELS)
    return tl.program_id(0) // column_tiles, span(tl.program_id(0) % column_tiles, CHANNELS)


@triton.jit
def _centre_and_scale(
    mean: tl.tensor, variance: tl.tensor, epsilon: float, columns: tl.tensor, channels: int
) -> tl.tensor:
    return _by_channel(mean, columns, channels), tl.rsqrt(_by_channel(variance, columns, channels) + epsilon)


@triton.jit
def _affine(standard: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, channels: int) -> tl.tensor:
    return standard * _by_channel(weight, columns, channels) + _by_channel(bias, columns, channels)


@triton.jit
def _store_parts(
    parts: tl.tensor, first: tl.tensor, second: tl.tensor, part: int, splits: int, columns: tl.tensor, channels: int
) -> None:
    tl.store(parts + 2 * columns * splits + part, tl.sum(first, 0), columns < channels)
    tl.store(parts + (2 * columns + 1) * splits + part, tl.sum(second, 0), columns < channels)


@triton.jit
def _add_parts(parts: tl.tensor, splits: int) -> tl.tensor:
    """This program's channel's two sums."""
    places = tl.arange(0, MOST_SPLITS)
    mine, inside = parts + 2 * tl.program_id(0) * splits + places, places < splits
    return tl.sum(tl.load(mine, inside, 0)), tl.sum(tl.load(mine + splits, inside, 0))


@fuse_arithmetic
@triton.jit(do_not_specialize=["pixels", "splits"])
def _moment_parts(x: tl.tensor, parts: tl.tensor, pixels: int, channels: int, splits: int) -> None:
    part, columns = _my_tile(channels)
    # Measured from the first pixel, the variance survives a mean that is far larger than the spread.
    origin = _by_channel(x, columns, channels)
    total, squares = tl.zeros((SUM_ROWS, CHANNELS), tl.float32), tl.zeros((SUM_ROWS, CHANNELS), tl.float32)
    # Last rows first: they were written last and are still in the L2 cache, as the first will be for the next kernel.
    tile = tl.cdiv(pixels, SUM_ROWS) - 1 - part
    while tile >= 0:
        rows = span(tile, SUM_ROWS)
        centred = tl.where(rows[:, None] < pixels, load_tile(x, rows, columns, pixels, channels) - origin, 0.0)
        total += centred
        squares += centred * centred
        tile -= splits
    _store_parts(parts, total, squares, part, splits, columns, channels)


@fuse_arithmetic
@triton.jit(do_not_specialize=["pixels", "splits"])
def _moments(
    x: tl.tensor, parts: tl.tensor, means: tl.tensor, variances: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, batches: tl.tensor, pixels: int, splits: int, momentum: float,
) -> None:  # fmt: skip
    channel = tl.program_id(0)
    total, squares = _add_parts(parts, splits)
    offset = total / pixels
    mean, variance = tl.load(x + channel).to(tl.float32) + offset, squares / pixels - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    tl.store(means + channel, mean)
    tl.store(variances + channel, variance)
    unbiased = variance * pixels / (pixels - 1)
    tl.store(running_mean + channel, (1 - momentum) * tl.load(running_mean + channel) + momentum * mean)
    tl.store(running_var + channel, (1 - momentum) * tl.load(running_var + channel) + momentum * unbiased)
    if channel == 0:
        tl.atomic_add(batches, 1)


@fuse_arithmetic
@triton.jit(do_not_specialize=["pixels"])
def _normalize(
    x: tl.tensor, shortcut: tl.tensor, y: tl.tensor, mean: tl.tensor, variance: tl.tensor, epsilon: float,
    weight: tl.tensor, bias: tl.tensor, pixels: int, channels: int, RELU: tl.constexpr,
) -> None:  # fmt: skip
    tile, columns = _my_tile(channels)
    rows = span(tile, MAP_ROWS)
    centre, scale = _centre_and_scale(mean, variance, epsilon, columns, channels)
    standard = (load_tile(x, rows, columns, pixels, channels) - centre) * scale
    values = _affine(standard, weight, bias, columns, channels)
    if shortcut is not None:
        values += load_tile(shortcut, rows, columns, pixels, channels)
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # tl.maximum would hide a NaN
    store_tile(y, rows, columns, pixels, channels, values)


@fuse_arithmetic
@triton.jit(do_not_specialize=["pixels", "splits"])
def _gradient_parts(
    upstream: tl.tensor, twin_upstream: tl.tensor, x: tl.tensor, y: tl.tensor, by_shortcut: tl.tensor,
    parts: tl.tensor, mean: tl.tensor, variance: tl.tensor, epsilon: float, weight: tl.tensor, bias: tl.tensor,
    pixels: int, channels: int, splits: int, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """With a shortcut, also writes the gradient before the ReLU. Without one, the ReLU's input follows from x."""
    part, columns = _my_tile(channels)
    centre, scale = _centre_and_scale(mean, variance, epsilon, columns, channels)
    by_bias, by_weight = tl.zeros((SUM_ROWS, CHANNELS), tl.float32), tl.zeros((SUM_ROWS, CHANNELS), tl.float32)
    tile = tl.cdiv(pixels, SUM_ROWS) - 1 - part
    while tile >= 0:
        rows = span(tile, SUM_ROWS)
        standard = (load_tile(x, rows, columns, pixels, channels) - centre) * scale
        pull = load_tile(upstream, rows, columns, pixels, channels)
        if twin_upstream is not None:
            pull += load_tile(twin_upstream, rows, columns, pixels, channels)
        if y is not None:
            pull = tl.where(load_tile(y, rows, columns, pixels, channels) > 0, pull, 0.0)
            store_tile(by_shortcut, rows, columns, pixels, channels, pull)
        elif RELU:
            pull = tl.where(_affine(standard, weight, bias, columns, channels) > 0, pull, 0.0)
        by_bias += pull
        by_weight += pull * standard
        tile -= splits
    _store_parts(parts, by_bias, by_weight, part, splits, columns, channels)


@fuse_arithmetic
@triton.jit(do_not_specialize=["splits"])
def _parameter_gradients(parts: tl.tensor, by_bias: tl.tensor, by_weight: tl.tensor, splits: int) -> None:
    first, second = _add_parts(parts, splits)
    tl.store(by_bias + tl.program_id(0), first)
    tl.store(by_weight + tl.program_id(0), second)


@fuse_arithmetic
@triton.jit(do_not_specialize=["pixels"])
def _input_gradient(
    upstream: tl.tensor, x: tl.tensor, by_x: tl.tensor, by_bias: tl.tensor, by_weight: tl.tensor, mean: tl.tensor,
    variance: tl.tensor, epsilon: float, weight: tl.tensor, bias: tl.tensor, pixels: int, channels: int,
    RELU: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    tile, columns = _my_tile(channels)
    rows = span(tile, MAP_ROWS)
    centre, scale = _centre_and_scale(mean, variance, epsilon, columns, channels)
    standard = (load_tile(x, rows, columns, pixels, channels) - centre) * scale
    pull = load_tile(upstream, rows, columns, pixels, channels)
    if RELU:
        pull = tl.where(_affine(standard, weight, bias, columns, channels) > 0, pull, 0.0)
    if TRAINING:
        pull -= _affine(standard, by_weight, by_bias, columns, channels) * (1.0 / pixels)
    store_tile(by_x, rows, columns, pixels, channels, pull * (_by_channel(weight, columns, channels) * scale))


def _tiling(x: Tensor) -> tuple[int, int, int, int, int]:
    """Pixels, channels, the programs of an elementwise pass and of a sum, and the latter's number along the rows."""
    pixels, channels = x.numel() // x.shape[1], x.shape[1]
    column_tiles = triton.cdiv(channels, CHANNELS.value)
    splits = max(1, min(triton.cdiv(pixels, SUM_ROWS.value), SUM_PROGRAMS // column_tiles))
    return pixels, channels, triton.cdiv(pixels, MAP_ROWS.value) * column_tiles, splits * column_tiles, splits


def _moments_for(x: Tensor, norm: Any) -> Moments:
    """In training mode, it also updates the running statistics."""
    if not norm.training:
        return Moments(norm.running_mean, norm.running_var, norm.eps)
    pixels, channels, _, sums, splits = _tiling(x)
    if pixels == 1:
        raise ValueError("BatchNorm needs more than one value a channel.")
    mean, variance, parts = floats(x, channels), floats(x, channels), floats(x, channels, 2, splits)
    _moment_parts[sums,](x, parts, pixels, channels, splits, num_warps=SUM_WARPS)
    running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    _moments[channels,](x, parts, mean, variance, *running, pixels, splits, norm.momentum, num_warps=1)
    return Moments(mean, variance, norm.eps)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, relu: bool
    ) -> tuple[Tensor, Tensor]:
        x, shortcut = channels_last(x), None if shortcut is None else channels_last(shortcut)
        y, moments, (pixels, channels, tiles, _, _) = torch.empty_like(x), _moments_for(x, norm), _tiling(x)
        _normalize[tiles,](x, shortcut, y, *moments, weight, bias, pixels, channels, relu, num_warps=MAP_WARPS)
        ctx.save_for_backward(x, None if shortcut is None else y, weight, bias)
        ctx.moments, ctx.relu, ctx.training = moments, relu, norm.training
        ctx.set_materialize_grads(False)
        return y, y.detach()

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream, *twins = (channels_last(each) for each in upstreams if each is not None)
        (x, y, weight, bias), relu = ctx.saved_tensors, ctx.relu
        pixels, channels, tiles, sums, splits = _tiling(x)
        by_x, by_shortcut = torch.empty_like(x), None if y is None else torch.empty_like(x)
        parts, by_weight, by_bias = floats(x, channels, 2, splits), floats(x, channels), floats(x, channels)
        twin, shared = twins[0] if twins else None, (*ctx.moments, weight, bias, pixels, channels)
        _gradient_parts[sums,](upstream, twin, x, y, by_shortcut, parts, *shared, splits, relu, num_warps=SUM_WARPS)
        _parameter_gradients[channels,](parts, by_bias, by_weight, splits, num_warps=1)
        if by_shortcut is not None:
            upstream, relu = by_shortcut, False
        _input_gradient[tiles,](upstream, x, by_x, by_bias, by_weight, *shared, relu, ctx.training, num_warps=MAP_WARPS)
        return by_x, by_shortcut, by_weight, by_bias, None, None


def batch_norm(x: Tensor, norm: nn.BatchNorm2d, relu: bool) -> Tensor:
    """`norm(x)`, then ReLU if asked."""
    result: Tensor = _BatchNorm.apply(x, None, norm.weight, norm.bias, norm, relu)[0]
    return result


def residual_batch_norm(x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor) -> tuple[Tensor, Tensor]:
    """`relu(norm(x) + shortcut)` twice, in one memory: one for each consumer. The kernel adds their gradients."""
    twins: tuple[Tensor, Tensor] = _BatchNorm.apply(x, shortcut, norm.weight, norm.bias, norm, True)
    return twins
