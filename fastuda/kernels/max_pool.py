"""A ResNet's 3 x 3 max pool with stride 2, in channels_last. Derivation: kernels/max_pool.md."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels.tiles import channels_last, fuse_arithmetic, span

PIXELS = tl.constexpr(16)
CHANNELS = tl.constexpr(64)
NO_TAP = tl.constexpr(9)


@triton.jit
def _my_pixels(images: int, height: int, width: int) -> tl.tensor:
    """Whether each exists, and its image, row and column."""
    pixels = span(tl.program_id(0), PIXELS)[:, None]
    return pixels < images * height * width, pixels // (height * width), pixels // width % height, pixels % width


@triton.jit
def _places(
    exists: tl.tensor, image: tl.tensor, row: tl.tensor, column: tl.tensor, height: int, width: int, channels: int
) -> tl.tensor:
    """The places of this program's channels at these pixels, and whether each lies within the images."""
    mine = span(tl.program_id(1), CHANNELS)[None, :]
    inside = exists & (row >= 0) & (row < height) & (column >= 0) & (column < width) & (mine < channels)
    return ((image * height + row) * width + column).to(tl.int64) * channels + mine, inside


@fuse_arithmetic
@triton.jit(do_not_specialize=["images"])
def _pool(x: tl.tensor, y: tl.tensor, taps: tl.tensor, images: int, height: int, width: int, channels: int) -> None:
    pooled_height, pooled_width = (height + 1) // 2, (width + 1) // 2
    exists, image, row, column = _my_pixels(images, pooled_height, pooled_width)
    best = tl.full((PIXELS, CHANNELS), -float("inf"), tl.float32)
    best_tap = tl.full((PIXELS, CHANNELS), 4, tl.int32)  # the centre is always within the image
    for tap in tl.static_range(9):
        places, inside = _places(
            exists, image, 2 * row + tap // 3 - 1, 2 * column + tap % 3 - 1, height, width, channels
        )
        values = tl.load(x + places, inside, 0).to(tl.float32)
        better = inside & ((values > best) | (values != values))  # as in PyTorch: the first of equals, and any NaN
        best, best_tap = tl.where(better, values, best), tl.where(better, tap, best_tap)
    places, inside = _places(exists, image, row, column, pooled_height, pooled_width, channels)
    tl.store(y + places, best, inside)
    tl.store(taps + places, best_tap, inside)


@fuse_arithmetic
@triton.jit(do_not_specialize=["images"])
def _spread(
    upstream: tl.tensor, taps: tl.tensor, by_x: tl.tensor, images: int, height: int, width: int, channels: int
) -> None:
    """A program takes blocks of 2 x 2 pixels. Four windows reach into a block, with nine taps in all."""
    pooled_height, pooled_width = (height + 1) // 2, (width + 1) // 2
    exists, image, row, column = _my_pixels(images, pooled_height, pooled_width)
    for pixel in tl.static_range(4):
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for down in tl.static_range(1 + pixel // 2):
            for right in tl.static_range(1 + pixel % 2):
                places, inside = _places(
                    exists, image, row + down, column + right, pooled_height, pooled_width, channels
                )
                chosen = (
                    tl.load(taps + places, inside, NO_TAP)
                    == 3 * (1 + pixel // 2 - 2 * down) + 1 + pixel % 2 - 2 * right
                )
                total += tl.where(chosen, tl.load(upstream + places, inside, 0).to(tl.float32), 0.0)
        places, inside = _places(exists, image, 2 * row + pixel // 2, 2 * column + pixel % 2, height, width, channels)
        tl.store(by_x + places, total, inside)


def _grid(pooled: Tensor) -> tuple[int, int]:
    channels = pooled.shape[1]
    return triton.cdiv(pooled.numel() // channels, PIXELS.value), triton.cdiv(channels, CHANNELS.value)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        y = x.new_empty((images, (height + 1) // 2, (width + 1) // 2, channels)).permute(0, 3, 1, 2)
        taps = torch.empty_like(y, dtype=torch.int8)
        _pool[_grid(y)](channels_last(x), y, taps, images, height, width, channels)
        ctx.save_for_backward(taps)
        ctx.sizes = (images, height, width, channels)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        by_x = upstream.new_empty(ctx.sizes)
        _spread[_grid(upstream)](channels_last(upstream), *ctx.saved_tensors, by_x, *ctx.sizes)
        return by_x.permute(0, 3, 1, 2)


def max_pool(x: Tensor) -> Tensor:
    """`max_pool2d(x, 3, stride=2, padding=1)`."""
    result: Tensor = _MaxPool.apply(x)
    return result
