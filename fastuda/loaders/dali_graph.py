"""DALI's graphs. They hold no randomness: each view comes with a table of its arguments, made from the plan.

A slot has one branch (equalize). Its other operations all run, each with arguments that make it the identity unless the
plan picked it. That keeps the graphs under 80 operators.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import fn, pipeline_def, types

from fastuda.kernels.augment_codes import GREY, MIRROR, SLOTS, UPSIDE_DOWN, Op
from fastuda.loaders.plan import Floats, Plan
from fastuda.models.preprocessing import Size, sides

LUMA = np.tile(np.array([0.299, 0.587, 0.114]), (3, 1))
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
CENTER_TAP = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]])

# The table has three columns, so that a slice of it is a matrix. These are its arguments' heights and widths.
SLOT_SHAPES = {"warp": (2, 3), "mix": (3, 3), "mean_mix": (3, 3), "taps": (3, 3)}
SLOT_SHAPES |= dict.fromkeys(["stretch_above", "invert_above", "bits", "equalize"], (1, 1))
SHAPES = {"crop": (2, 3), "strong": (1, 1), "cutout_corner": (1, 2), "cutout_shape": (1, 2)}
SHAPES |= {f"{name}{slot}": shape for slot in range(SLOTS) for name, shape in SLOT_SHAPES.items()}
*_STARTS, TABLE_ROWS = accumulate((height for height, _ in SHAPES.values()), initial=0)
STARTS = dict(zip(SHAPES, _STARTS, strict=True))


def argument_tables(plan: Plan, size: Size) -> Floats:
    """One table for each of the plan's views."""
    tables = np.zeros((len(plan.crops), TABLE_ROWS, 3), np.float32)
    left, top, flip = plan.crops.T
    (rows, columns), across, down, zero = sides(size), flip & MIRROR > 0, flip & UPSIDE_DOWN > 0, np.zeros_like(left)
    crop = [1 - 2 * across, zero, left + across * columns, zero, 1 - 2 * down, top + down * rows]
    arguments = {"crop": np.stack(crop, -1)}
    if plan.strong:
        corners, far_corners = plan.cutouts[:, :2], plan.cutouts[:, 2:]
        arguments |= {"strong": np.ones(plan.strong), "cutout_corner": corners, "cutout_shape": far_corners - corners}
        for slot in range(SLOTS):
            own = _slot_arguments(plan.ops[:, slot], plan.amounts[:, slot]) | {"warp": plan.warps[:, slot]}
            arguments |= {f"{name}{slot}": values for name, values in own.items()}
    for name, values in arguments.items():
        height, width = SHAPES[name]
        tables[-len(values) :, STARTS[name] : STARTS[name] + height, :width] = values.reshape(-1, height, width)
    return tables


def _slot_arguments(ops: NDArray[Any], amounts: NDArray[Any]) -> dict[str, NDArray[Any]]:
    def factor(op: Op) -> NDArray[Any]:
        return np.where(ops == op, amounts, 1)[:, None, None]

    color, contrast, sharpness = factor(Op.COLOR), factor(Op.CONTRAST), factor(Op.SHARPNESS)
    return {
        "mix": factor(Op.BRIGHTNESS) * contrast * (color * np.eye(3) + (1 - color) * LUMA),
        "mean_mix": (1 - contrast) * LUMA,
        "taps": sharpness * CENTER_TAP + (1 - sharpness) * SMOOTH,
        "stretch_above": np.where(ops == Op.AUTOCONTRAST, 0, 255),
        "bits": np.where(ops == Op.POSTERIZE, amounts, 255),
        "invert_above": np.select([ops == Op.SOLARIZE, ops == Op.EQUALIZE], [amounts - 1, -1], 255),
        "equalize": ops == Op.EQUALIZE,
    }


def _argument(table: Any, name: str, device: str = "cpu", **conversion: Any) -> Any:
    values = fn.slice(table, start=[STARTS[name], 0], shape=SHAPES[name], axes=[0, 1], **conversion)
    return values.gpu() if device == "gpu" else values


def _warp(images: Any, matrix: Any, size: Size) -> Any:
    return fn.warp_affine(
        images, matrix=matrix, size=list(sides(size)), interp_type=types.INTERP_NN, fill_value=float(GREY)
    )


def _slot(images: Any, table: Any, slot: int, size: Size, device: str) -> Any:
    images = _warp(images, _argument(table, f"warp{slot}"), size)
    images = fn.filter(images, _argument(table, f"taps{slot}", device), border="clamp")

    lowest = fn.reductions.min(images, axes=[0, 1])
    span = fn.reductions.max(images, axes=[0, 1]) - lowest
    stretch = span > _argument(table, f"stretch_above{slot}", device)
    mean = fn.reductions.mean(images, axes=[0, 1], keep_dims=True)
    mean = fn.coord_transform(mean, M=_argument(table, f"mean_mix{slot}"))
    mixed = fn.coord_transform(images, M=_argument(table, f"mix{slot}")) + (mean - lowest * stretch)
    images = fn.cast(mixed * (255.0 / span) ** stretch, dtype=types.UINT8)

    white = types.Constant(255).uint8()
    inverted = (images > _argument(table, f"invert_above{slot}", device)) * white
    images = (images ^ inverted) & _argument(table, f"bits{slot}", device, dtype=types.UINT8)
    if table[STARTS[f"equalize{slot}"], 0]:
        # DALI's equalize is the mirror image of the plan's, so it sees inverted pixels, which are turned back here.
        images = fn.equalize(images) ^ white
    return images


@pipeline_def(enable_conditionals=True)
def views_graph(*, source: Callable[[], Any], size: Size, device: str) -> Any:
    """`source` gives each view's image and table. DALI reads them where they are."""
    images, table = fn.external_source(source, num_outputs=2, no_copy=True)
    views = _warp(images.gpu() if device == "gpu" else images, _argument(table, "crop"), size)
    if table[STARTS["strong"], 0]:
        for slot in range(SLOTS):
            views = _slot(views, table, slot, size, device)
        corner, shape = _argument(table, "cutout_corner"), _argument(table, "cutout_shape")
        views = fn.erase(views, anchor=corner, shape=shape, axes=[1, 0], fill_value=float(GREY))
    return views


@pipeline_def(prefetch_queue_depth=1)
def decode_graph(*, size: Size, device: str) -> Any:
    files, where = fn.external_source(name="files"), "mixed" if device == "gpu" else "cpu"
    images = fn.decoders.image(files, device=where, output_type=types.RGB, jpeg_fancy_upsampling=True)
    return fn.resize(images, size=list(sides(size)), interp_type=types.INTERP_LINEAR, antialias=True)


def placement(device: Any) -> dict[str, Any]:
    """Where a graph runs, for a torch device."""
    gpu = device.type == "cuda"
    return {"device": "gpu" if gpu else "cpu", "device_id": (device.index or 0) if gpu else None}
