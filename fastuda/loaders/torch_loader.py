"""Applies a plan on the host with Pillow. Its pixels are the reference for the other loaders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from fastuda.data.images import Pixels
from fastuda.data.store import ImageStore
from fastuda.kernels.augment_codes import GREY, MIRROR, UPSIDE_DOWN, Op
from fastuda.loaders.loader import Inputs, Loader
from fastuda.loaders.plan import Plan
from fastuda.models.preprocessing import Size, sides
from fastuda.runtime.threads import cores

ENHANCERS: dict[int, Callable[[Image.Image], Any]] = {
    Op.BRIGHTNESS: ImageEnhance.Brightness,
    Op.COLOR: ImageEnhance.Color,
    Op.CONTRAST: ImageEnhance.Contrast,
    Op.SHARPNESS: ImageEnhance.Sharpness,
}


def _equalize(image: Image.Image) -> Image.Image:
    """Pillow's mapping without its integer division, which distorts small images and those with a white background."""
    counts = np.reshape(image.histogram(), (3, 256))
    darker = counts.cumsum(1) - counts
    below_brightest = (darker * (counts > 0)).max(1, keepdims=True)
    table = np.where(below_brightest > 0, 255 * darker / below_brightest.clip(1) + 0.5, np.arange(256))
    return image.point(table.clip(0, 255).astype(int).ravel().tolist())


def apply_operation(image: Image.Image, op: int, amount: float, warp: list[float]) -> Image.Image:
    if op == Op.IDENTITY:
        return image
    if op == Op.AUTOCONTRAST:
        return ImageOps.autocontrast(image)
    if op == Op.EQUALIZE:
        return _equalize(image)
    if op == Op.POSTERIZE:
        return ImageOps.posterize(image, int(amount).bit_count())
    if op == Op.SOLARIZE:
        return ImageOps.solarize(image, int(amount))
    if op in ENHANCERS:
        return ENHANCERS[op](image).enhance(amount)
    return image.transform(image.size, Image.Transform.AFFINE, warp, fillcolor=(GREY,) * 3)


def apply_plan(images: list[Pixels], plan: Plan, size: Size) -> Pixels:
    """The plan's views of `images`, which are its rows."""
    height, width = sides(size)
    views = np.empty((len(plan.crops), height, width, 3), np.uint8)
    for view, owner, (left, top, flip) in zip(views, plan.owners, plan.crops.tolist(), strict=True):
        crop = images[owner][top : top + height, left : left + width][:: -1 if flip & UPSIDE_DOWN else 1]
        if flip & MIRROR:
            for channel in range(3):  # NumPy reverses long strided runs far faster than runs of three bytes
                view[..., channel] = crop[:, ::-1, channel]
        else:
            view[:] = crop
    for number, view in enumerate(views[plan.weak :]):
        if plan.ops[number].any():
            image = Image.fromarray(view)
            for op, amount, warp in zip(plan.ops[number], plan.amounts[number], plan.warps[number], strict=True):
                image = apply_operation(image, int(op), float(amount), warp.tolist())
            view[:] = np.asarray(image)
        left, top, right, bottom = plan.cutouts[number]
        view[top:bottom, left:right] = GREY
    return views


@dataclass
class TorchLoader(Loader):
    store: ImageStore

    def load(self, plan: Plan) -> Inputs:
        return {"views": self.stage(apply_plan(self.store.take(plan.rows), plan, self.preprocessing.image_size))}

    @property
    def threads(self) -> int:
        return min(cores(), 4)
