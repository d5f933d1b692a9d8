"""Applies a plan to resized images: one launch for the crops, and two for each slot. See kernels/augment.md."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuda.kernels import augment_codes
from fastuda.kernels.augment_codes import SLOTS, Op
from fastuda.kernels.tiles import fuse_arithmetic, span

BLOCK = tl.constexpr(2048)
GREY = tl.constexpr(augment_codes.GREY)
MIRROR = tl.constexpr(augment_codes.MIRROR)
UPSIDE_DOWN = tl.constexpr(augment_codes.UPSIDE_DOWN)
SLOT_FIELDS = tl.constexpr(8)  # the operation, its amount, and the warp

AUTOCONTRAST = tl.constexpr(int(Op.AUTOCONTRAST))
EQUALIZE = tl.constexpr(int(Op.EQUALIZE))
BRIGHTNESS = tl.constexpr(int(Op.BRIGHTNESS))
COLOR = tl.constexpr(int(Op.COLOR))
CONTRAST = tl.constexpr(int(Op.CONTRAST))
SHARPNESS = tl.constexpr(int(Op.SHARPNESS))
POSTERIZE = tl.constexpr(int(Op.POSTERIZE))
SOLARIZE = tl.constexpr(int(Op.SOLARIZE))


@triton.jit
def _my_bytes(H: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """This program's places in a view, whether each lies within it, and its row, column and channel."""
    places = span(tl.program_id(1), BLOCK)
    return places, places < H * W * 3, places // (W * 3), places // 3 % W, places % 3


@triton.jit
def _image(images: tl.tensor, number: tl.tensor, PIXELS: tl.constexpr) -> tl.tensor:
    return images + number.to(tl.int64) * (PIXELS * 3)


@triton.jit
def _normalized(values: tl.tensor, channel: tl.tensor, gain: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return values.to(tl.float32) * _by_channel(gain, channel) + _by_channel(offset, channel)


@triton.jit
def _by_channel(three: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.where(channel == 0, tl.load(three), tl.where(channel == 1, tl.load(three + 1), tl.load(three + 2)))


@triton.jit
def _luma(pixels: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Pillow's 16-bit fixed-point form of ITU-R 601."""
    red = tl.load(pixels, inside, 0).to(tl.int32)
    green = tl.load(pixels + 1, inside, 0).to(tl.int32)
    blue = tl.load(pixels + 2, inside, 0).to(tl.int32)
    return (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16


@triton.jit
def _blend(base: tl.tensor, values: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return (base + factor * (values - base)).to(tl.int32)


@fuse_arithmetic
@triton.jit
def _crop(
    images: tl.tensor, crops: tl.tensor, views: tl.tensor, strong: tl.tensor, gain: tl.tensor, offset: tl.tensor,
    weak_count: int, STORED_H: tl.constexpr, STORED_W: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """Weak views leave finished. Strong ones stay bytes for the slots."""
    view = tl.program_id(0)
    places, inside, y, x, channel = _my_bytes(H, W)
    crop = crops + 4 * view
    x = tl.load(crop + 1) + tl.where((tl.load(crop + 3) & MIRROR) != 0, W - 1 - x, x)
    y = tl.load(crop + 2) + tl.where((tl.load(crop + 3) & UPSIDE_DOWN) != 0, H - 1 - y, y)
    values = tl.load(_image(images, tl.load(crop), STORED_H * STORED_W) + (y * STORED_W + x) * 3 + channel, inside, 0)
    if view < weak_count:
        tl.store(_image(views, view, H * W) + places, _normalized(values, channel, gain, offset), inside)
    else:
        tl.store(_image(strong, view - weak_count, H * W) + places, values, inside)


@fuse_arithmetic
@triton.jit
def _tables(images: tl.tensor, slots: tl.tensor, tables: tl.tensor, STRIDE: tl.constexpr, PIXELS: tl.constexpr) -> None:
    """One channel's lookup table. It covers every operation that maps a level to a level."""
    number, channel = tl.program_id(0), tl.program_id(1)
    image = _image(images, number, PIXELS)
    op, amount = tl.load(slots + number * STRIDE).to(tl.int32), tl.load(slots + number * STRIDE + 1)
    trips: tl.constexpr = (PIXELS + BLOCK - 1) // BLOCK
    levels = tl.arange(0, 256)
    table = levels
    if (op == AUTOCONTRAST) | (op == EQUALIZE):
        counts = tl.zeros((256,), tl.int32)
        for trip in range(trips):
            pixels = span(trip, BLOCK)
            counts += tl.histogram(tl.load(image + pixels * 3 + channel, pixels < PIXELS, 0).to(tl.int32), 256)
        counts -= tl.where(levels == 0, trips * BLOCK - PIXELS, 0)  # the last trip's padding
        darkest, brightest = tl.min(tl.where(counts > 0, levels, 255)), tl.max(tl.where(counts > 0, levels, 0))
        if brightest > darkest:
            if op == AUTOCONTRAST:
                table = (levels - darkest) * 255 // (brightest - darkest)
            else:
                darker = tl.cumsum(counts, 0) - counts
                table = (255.0 * darker / tl.max(tl.where(counts > 0, darker, 0)) + 0.5).to(tl.int32)
    elif op == CONTRAST:
        lumas = tl.zeros((BLOCK,), tl.int32)
        for trip in range(trips):
            lumas += _luma(image + span(trip, BLOCK) * 3, span(trip, BLOCK) < PIXELS)
        table = _blend((tl.sum(lumas) + PIXELS // 2) // (PIXELS), levels, amount)
    elif op == BRIGHTNESS:
        table = _blend(0, levels, amount)
    elif op == POSTERIZE:
        table = levels & amount.to(tl.int32)
    elif op == SOLARIZE:
        table = tl.where(levels < amount, levels, 255 - levels)
    tl.store(tables + (number * 3 + channel) * 256 + levels, tl.minimum(tl.maximum(table, 0), 255))


@fuse_arithmetic
@triton.jit
def _slot(
    images: tl.tensor, slots: tl.tensor, tables: tl.tensor, cutouts: tl.tensor, results: tl.tensor, gain: tl.tensor,
    offset: tl.tensor, LAST: tl.constexpr, STRIDE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """One operation. The last slot also cuts out and normalises."""
    number = tl.program_id(0)
    image, slot = _image(images, number, H * W), slots + number * STRIDE
    op, amount = tl.load(slot).to(tl.int32), tl.load(slot + 1)
    places, inside, y, x, channel = _my_bytes(H, W)
    if op == COLOR:
        values = tl.load(image + places, inside, 0).to(tl.int32)
        values = _blend(_luma(image + places - channel, inside), values, amount)
    elif op == SHARPNESS:
        values = tl.load(image + places, inside, 0).to(tl.int32)
        interior = (x > 0) & (x < W - 1) & (y > 0) & (y < H - 1)
        around = 4 * values
        for tap in range(9):
            around += tl.load(image + places + ((tap // 3 - 1) * W + tap % 3 - 1) * 3, interior, 0).to(tl.int32)
        values = _blend(tl.where(interior, (around + 6) // 13, values), values, amount)
    else:
        from_x = tl.floor(tl.load(slot + 2) * (x + 0.5) + tl.load(slot + 3) * (y + 0.5) + tl.load(slot + 4)).to(
            tl.int32
        )
        from_y = tl.floor(tl.load(slot + 5) * (x + 0.5) + tl.load(slot + 6) * (y + 0.5) + tl.load(slot + 7)).to(
            tl.int32
        )
        found = inside & (from_x >= 0) & (from_x < W) & (from_y >= 0) & (from_y < H)
        values = tl.load(image + (from_y * W + from_x) * 3 + channel, found, GREY).to(tl.int32)
        values = tl.load(tables + (number * 3 + channel) * 256 + values).to(tl.int32)
    if LAST:
        box = cutouts + 4 * number
        cut = (x >= tl.load(box)) & (y >= tl.load(box + 1)) & (x < tl.load(box + 2)) & (y < tl.load(box + 3))
        values = _normalized(tl.where(cut, GREY, values), channel, gain, offset)
    tl.store(_image(results, number, H * W) + places, values, inside)


def render_views(
    images: Tensor,
    crops: Tensor,
    slots: Tensor,
    cutouts: Tensor,
    gain: Tensor,
    offset: Tensor,
    size: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """Normalised channels_last views of `images`, which are n x height x width x 3 bytes.

    `crops` holds each view's image, left, top and flip. `slots` and `cutouts` describe the last, strong views.
    """
    count, strong_count, pixels = len(crops), len(slots), size[0] * size[1]
    weak_count, tiles = count - strong_count, triton.cdiv(pixels * 3, BLOCK.value)
    views = images.new_empty((count, *size, 3), dtype=dtype)
    strong = images.new_empty((max(strong_count, 1), *size, 3))
    tables, stride = images.new_empty((strong_count, 3, 256)), SLOTS * SLOT_FIELDS.value
    _crop[count, tiles](images, crops, views, strong, gain, offset, weak_count, *images.shape[1:3], *size, num_warps=8)
    for number in range(SLOTS if strong_count else 0):
        slot, last = slots[:, number], number == SLOTS - 1
        results = views[weak_count:] if last else torch.empty_like(strong)
        _tables[strong_count, 3](strong, slot, tables, stride, pixels, num_warps=8)
        _slot[strong_count, tiles](
            strong, slot, tables, cutouts, results, gain, offset, last, stride, *size, num_warps=8
        )
        strong = results
    return views.permute(0, 3, 1, 2)
