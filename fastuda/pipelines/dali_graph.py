"""DALI's graphs. They hold no randomness: every per-sample argument is fed from the plan.

A slot has one branch (equalize). Its other operations all run, each with arguments that make it the identity unless the
plan picked it. That keeps the largest graph under 80 operators.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import fn, pipeline_def, types

from fastuda.kernels.operations import GREY, SLOTS, Op
from fastuda.pipelines.plan import Plan

LUMA = np.tile(np.array([0.299, 0.587, 0.114]), (3, 1))
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
CENTER_TAP = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]])

Feed = dict[str, NDArray[Any]]


def crop_matrices(crops: NDArray[Any], size: int) -> NDArray[np.float32]:
    """A crop and a flip as one warp."""
    left, top, flip = crops.T
    zero = np.zeros_like(left)
    return np.stack([1 - 2 * flip, zero, left + flip * size, zero, zero + 1, top], -1, dtype=np.float32).reshape(
        -1, 2, 3
    )


def strong_feed(plan: Plan, size: int) -> Feed:
    corners, far_corners = plan.cutouts[:, :2], plan.cutouts[:, 2:]
    feed: Feed = {
        "strong_crop": crop_matrices(plan.crops[-plan.strong :], size),
        "cutout_corner": corners.astype(np.float32),
        "cutout_shape": (far_corners - corners).astype(np.float32),
    }
    for slot in range(SLOTS):
        arguments = _slot_feed(plan.ops[:, slot], plan.amounts[:, slot]) | {
            "warp": plan.warps[:, slot].reshape(-1, 2, 3)
        }
        feed |= {f"{name}{slot}": np.ascontiguousarray(value) for name, value in arguments.items()}
    return feed


def _slot_feed(ops: NDArray[Any], amounts: NDArray[Any]) -> Feed:
    def factor(op: Op) -> NDArray[Any]:
        return np.where(ops == op, amounts, 1)[:, None, None]

    color, contrast, sharpness = factor(Op.COLOR), factor(Op.CONTRAST), factor(Op.SHARPNESS)
    mix = factor(Op.BRIGHTNESS) * contrast * (color * np.eye(3) + (1 - color) * LUMA)
    return {
        "mix": mix.astype(np.float32),
        "mean_mix": ((1 - contrast) * LUMA).astype(np.float32),
        "taps": (sharpness * CENTER_TAP + (1 - sharpness) * SMOOTH).astype(np.float32),
        "stretch_above": np.where(ops == Op.AUTOCONTRAST, 0, 255).astype(np.uint8),
        "bits": np.where(ops == Op.POSTERIZE, amounts, 255).astype(np.uint8),
        "invert_above": np.select([ops == Op.SOLARIZE, ops == Op.EQUALIZE], [amounts - 1, -1], 255).astype(np.int16),
        "equalize": ops == Op.EQUALIZE,
    }


def _fed(name: str, device: str = "cpu") -> Any:
    return fn.external_source(name=name, device=device)


def _warp(images: Any, name: str, size: int) -> Any:
    return fn.warp_affine(
        images, matrix=_fed(name), size=[size, size], interp_type=types.INTERP_NN, fill_value=float(GREY)
    )


def _resized(encoded: bool, side: int, device: str) -> Any:
    if not encoded:
        return fn.external_source(name="images", device=device, layout="HWC", ndim=3, dtype=types.UINT8)
    images = fn.decoders.image(
        _fed("images"), device="mixed" if device == "gpu" else "cpu", output_type=types.RGB, jpeg_fancy_upsampling=True
    )
    return fn.resize(images, size=[side, side], interp_type=types.INTERP_LINEAR, antialias=True)


def _slot(images: Any, slot: int, size: int, device: str) -> Any:
    images = _warp(images, f"warp{slot}", size)
    images = fn.filter(images, _fed(f"taps{slot}", device), border="clamp")

    lowest = fn.reductions.min(images, axes=[0, 1])
    span = fn.reductions.max(images, axes=[0, 1]) - lowest
    stretch = span > _fed(f"stretch_above{slot}", device)
    mean = fn.coord_transform(fn.reductions.mean(images, axes=[0, 1], keep_dims=True), M=_fed(f"mean_mix{slot}"))
    mixed = fn.coord_transform(images, M=_fed(f"mix{slot}")) + (mean - lowest * stretch)
    images = fn.cast(mixed * (255.0 / span) ** stretch, dtype=types.UINT8)

    white = types.Constant(255).uint8()
    inverted = (images > _fed(f"invert_above{slot}", device)) * white
    images = (images ^ inverted) & _fed(f"bits{slot}", device)
    if _fed(f"equalize{slot}"):
        # DALI's equalize is the mirror image of the plan's, so it sees inverted pixels, which are turned back here.
        images = fn.equalize(images) ^ white
    return images


@pipeline_def(enable_conditionals=True, prefetch_queue_depth=1)
def views_graph(*, encoded: bool, strong: bool, side: int, size: int, device: str) -> Any:
    """One decode gives the weak view and, if asked, the strong one."""
    images = _resized(encoded, side, device)
    weak = _warp(images, "weak_crop", size)
    if not strong:
        return (weak,)
    view = _warp(images, "strong_crop", size)
    for slot in range(SLOTS):
        view = _slot(view, slot, size, device)
    cutout = {"anchor": _fed("cutout_corner"), "shape": _fed("cutout_shape"), "axes": [1, 0]}
    return weak, fn.erase(view, fill_value=float(GREY), **cutout)


@pipeline_def(prefetch_queue_depth=1)
def decode_graph(*, side: int, device: str) -> Any:
    return _resized(True, side, device)
