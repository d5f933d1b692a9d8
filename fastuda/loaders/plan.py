"""A plan says which pixels each view shows. Loaders only apply it."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from fastuda.data.index import Integers
from fastuda.kernels.augment_codes import MIRROR, SLOTS, UPSIDE_DOWN, Op
from fastuda.models.preprocessing import Size, margins, sides
from fastuda.runtime.sections import Section, as_list

Floats = NDArray[np.float32]


OPERATIONS = tuple(op.name.lower() for op in Op)


def _known_operations(names: tuple[str, ...]) -> tuple[str, ...]:
    """In a fixed order, so that the order in which they are written changes nothing."""
    if not names or set(names) - set(OPERATIONS):
        raise ValueError(f"give one or more of {', '.join(OPERATIONS)}")
    return tuple(name for name in OPERATIONS if name in names)


class AugmentConfig(Section):
    crop: Literal["random", "center"] = "random"
    flip: bool = True
    vertical_flip: bool = False
    operations: Annotated[tuple[str, ...], BeforeValidator(as_list), AfterValidator(_known_operations)] = OPERATIONS
    cutout: Annotated[int, Field(ge=0)] = 16
    frozen_views: Annotated[int, Field(ge=1, le=64)] = 3


class Plan(NamedTuple):
    """Views of the images in `rows`. The last `strong` views are strong ones."""

    rows: Integers
    owners: Integers  # views; the position in `rows` of the image that each shows
    crops: Integers  # views x (left, top, flip)
    variants: Integers  # views; picks among a frozen backbone's stored views, -1 for the centre crop
    ops: Integers  # strong x SLOTS
    amounts: Floats  # strong x SLOTS; a blend factor, a bit mask or a threshold
    warps: Floats  # strong x SLOTS x 6; maps an output pixel's centre to the input position
    cutouts: Integers  # strong x (left, top, right, bottom)

    @property
    def strong(self) -> int:
        return len(self.ops)

    @property
    def weak(self) -> int:
        return len(self.owners) - self.strong


def operation_arguments(ops: Integers, levels: Integers, signs: Integers, size: Size) -> tuple[Floats, Floats]:
    """The amount and the warp of each operation at its level, from 1 to 9."""
    amounts = np.where(ops == Op.POSTERIZE, 256 - 2.0 ** (4 - 4 * levels // 10), 0.05 + 0.09 * levels)
    amounts = np.where(ops == Op.SOLARIZE, 256 - 256 * levels // 10, amounts)

    def strength(op: Op, unit: float) -> NDArray[np.float64]:
        return (ops == op) * signs * levels * unit

    height, width = sides(size)
    angle = np.radians(strength(Op.ROTATE, 3))
    # On a grid of 1/1024, offset by 1/4096, float32 and Pillow's fixed point are both exact and never meet a pixel's
    # edge, so all loaders pick the same nearest pixel.
    linear = [np.cos(angle), strength(Op.SHEAR_X, 0.03) - np.sin(angle), strength(Op.SHEAR_Y, 0.03) + np.sin(angle)]
    cosine, xy, yx = np.round(np.array(linear) * 1024) / 1024
    left = (width * (1 - cosine) - height * xy) / 2 + np.round(strength(Op.TRANSLATE_X, 0.03 * width)) + 1 / 4096
    top = (height * (1 - cosine) - width * yx) / 2 + np.round(strength(Op.TRANSLATE_Y, 0.03 * height)) + 1 / 4096
    return amounts.astype(np.float32), np.stack([cosine, xy, left, yx, cosine, top], -1).astype(np.float32)


def center_plan(rows: Integers, size: Size) -> Plan:
    """The evaluation view."""
    rows_left, columns_left = margins(size)
    return _weak_plan(rows, np.tile([columns_left // 2, rows_left // 2, 0], (len(rows), 1)), np.full(len(rows), -1))


def _weak_plan(rows: Integers, crops: Integers, variants: Integers) -> Plan:
    amounts, warps = np.empty((0, SLOTS), np.float32), np.empty((0, SLOTS, 6), np.float32)
    ops, cutouts = np.empty((0, SLOTS), np.int64), np.empty((0, 4), np.int64)
    return Plan(rows, np.arange(len(rows)), crops, variants, ops, amounts, warps, cutouts)


def random_view(
    rows: Integers, size: Size, augment: AugmentConfig, strong: bool, key: tuple[int, ...], part: slice = slice(None)
) -> Plan:
    """Draw one view of each row from the random stream `key`, and keep `part` of them."""
    random = np.random.default_rng(key)
    count, margin, extent = len(rows), np.array(margins(size)[::-1]), sides(size)[::-1]  # across, then down
    flips = np.unique(np.arange(4) & (MIRROR * augment.flip | UPSIDE_DOWN * augment.vertical_flip))
    crops = random.integers(0, [*margin + 1, len(flips)], (count, 3))
    crops[:, 2] = flips[crops[:, 2]]
    if augment.crop == "center":
        crops[:, :2] = margin // 2
    weak = _weak_plan(rows[part], crops[part], random.integers(0, augment.frozen_views, count)[part])
    if not strong:
        return weak
    allowed = np.array([Op[name.upper()] for name in augment.operations])
    ops, applied, levels, signs = random.integers([0, 0, 1, 0], [len(allowed), 2, 10, 2], (count, SLOTS, 4))[part].T
    ops = (allowed[ops] * applied).T  # Op.IDENTITY is 0
    amounts, warps = operation_arguments(ops, levels.T, 2 * signs.T - 1, size)
    corners = random.integers(0, extent, (count, 2))[part] - augment.cutout // 2
    cutouts = np.hstack([corners, corners + augment.cutout]).clip(0, extent * 2)
    return weak._replace(ops=ops, amounts=amounts, warps=warps, cutouts=cutouts)


def join(*plans: Plan) -> Plan:
    """Those with strong views must come last."""
    joined = Plan(*(np.ascontiguousarray(np.concatenate(fields)) for fields in zip(*plans, strict=True)))
    starts = np.cumsum([0, *(len(plan.rows) for plan in plans[:-1])])
    return joined._replace(owners=joined.owners + starts.repeat([len(plan.owners) for plan in plans]))
