"""What each step sees: a pure function of the seed and the step. Loaders only apply it."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuda.config import AugmentConfig
from fastuda.data.images import stored_size
from fastuda.data.index import Integers
from fastuda.kernels.operations import SLOTS, Op

Floats = NDArray[np.float32]


class Views(IntEnum):
    """How many views a step sends through the network, in this order."""

    SOURCE = 1
    WEAK_TARGET = 2
    STRONG_TARGET = 3


class Plan(NamedTuple):
    """One weak view of each row, followed by one strong view of each of the last `strong` rows."""

    rows: Integers
    crops: Integers  # views x (left, top, flip)
    variants: Integers  # views; picks among a frozen backbone's stored views, -1 for the centre crop
    ops: Integers  # strong x SLOTS
    amounts: Floats  # strong x SLOTS; a blend factor, a bit mask or a threshold
    warps: Floats  # strong x SLOTS x 6; maps an output pixel's centre to the input position
    cutouts: Integers  # strong x (left, top, right, bottom)

    @property
    def strong(self) -> int:
        return len(self.ops)

    def per_view(self, per_row: Integers) -> Integers:
        """Repeat the entries of the rows that also have a strong view."""
        return np.concatenate([per_row, per_row[len(per_row) - self.strong :]])


def operation_arguments(ops: Integers, levels: Integers, signs: Integers, size: int) -> tuple[Floats, Floats]:
    """The amount and the warp of each operation at its level, from 1 to 9."""
    amounts = np.where(ops == Op.POSTERIZE, 256 - 2.0 ** (4 - 4 * levels // 10), 0.05 + 0.09 * levels)
    amounts = np.where(ops == Op.SOLARIZE, 256 - 256 * levels // 10, amounts)

    def strength(op: Op, unit: float) -> NDArray[np.float64]:
        return (ops == op) * signs * levels * unit

    angle = np.radians(strength(Op.ROTATE, 3))
    # On a grid of 1/1024, offset by 1/4096, float32 and Pillow's fixed point are both exact and never meet a pixel's
    # edge, so all loaders pick the same nearest pixel.
    linear = [np.cos(angle), strength(Op.SHEAR_X, 0.03) - np.sin(angle), strength(Op.SHEAR_Y, 0.03) + np.sin(angle)]
    cosine, xy, yx = np.round(np.array(linear) * 1024) / 1024
    left = size / 2 * (1 - cosine - xy) + np.round(strength(Op.TRANSLATE_X, 0.03 * size)) + 1 / 4096
    top = size / 2 * (1 - cosine - yx) + np.round(strength(Op.TRANSLATE_Y, 0.03 * size)) + 1 / 4096
    return amounts.astype(np.float32), np.stack([cosine, xy, left, yx, cosine, top], -1).astype(np.float32)


def center_plan(rows: Integers, size: int) -> Plan:
    """The evaluation view."""
    offset = (stored_size(size) - size) // 2
    return _weak_plan(rows, np.tile([offset, offset, 0], (len(rows), 1)), np.full(len(rows), -1))


def _weak_plan(rows: Integers, crops: Integers, variants: Integers) -> Plan:
    amounts, warps = np.empty((0, SLOTS), np.float32), np.empty((0, SLOTS, 6), np.float32)
    return Plan(rows, crops, variants, np.empty((0, SLOTS), np.int64), amounts, warps, np.empty((0, 4), np.int64))


def random_view(
    rows: Integers, size: int, augment: AugmentConfig, strong: bool, key: tuple[int, ...], part: slice = slice(None)
) -> Plan:
    """Draw one view of each row from the random stream `key`, and keep `part` of them. For `join` to combine."""
    random = np.random.default_rng(key)
    count, margin = len(rows), stored_size(size) - size
    crops = random.integers(0, [margin + 1, margin + 1, 2 if augment.flip else 1], (count, 3))
    if augment.crop == "center":
        crops[:, :2] = margin // 2
    weak = _weak_plan(rows[part], crops[part], random.integers(0, augment.frozen_views, count)[part])
    if not strong:
        return weak
    ops, applied, levels, signs = random.integers([0, 0, 1, 0], [len(Op), 2, 10, 2], (count, SLOTS, 4))[part].T
    ops = (ops * applied).T  # Op.IDENTITY is 0
    amounts, warps = operation_arguments(ops, levels.T, 2 * signs.T - 1, size)
    corners = random.integers(0, size, (count, 2))[part] - augment.cutout // 2
    cutouts = np.hstack([corners, corners + augment.cutout]).clip(0, size)
    return weak._replace(rows=rows[:0], ops=ops, amounts=amounts, warps=warps, cutouts=cutouts)


def join(*views: Plan) -> Plan:
    """Weak views, then at most one strong view, which shows the rows of the last weak one."""
    return Plan(*(np.ascontiguousarray(np.concatenate(fields)) for fields in zip(*views, strict=True)))


@lru_cache(maxsize=8)
def _epoch_order(count: int, key: tuple[int, ...]) -> Integers:
    return np.random.default_rng(key).permutation(count)


def sample(count: int, batch: int, step: int, key: tuple[int, ...]) -> Integers:
    """Batch number `step` of an endless run of shuffled epochs over `count` items."""
    epochs, places = np.divmod(np.arange(step * batch, (step + 1) * batch), count)
    first, last = int(epochs[0]), int(epochs[-1])
    return np.concatenate([_epoch_order(count, (*key, e))[places[epochs == e]] for e in range(first, last + 1)])


class StepPlan(NamedTuple):
    """The global batch, as positions among the source and target rows, and this process's share of its views."""

    source: Integers
    target: Integers
    plan: Plan


class Planner(NamedTuple):
    source_rows: Integers
    target_rows: Integers
    batch_size: int
    image_size: int
    augment: AugmentConfig
    seed: int
    rank: int = 0
    processes: int = 1
    # Positions among the target rows to draw from, with repeats. Default: each once.
    target_pool: Integers | None = None

    def step(self, step: int, views: Views) -> StepPlan:
        source = sample(len(self.source_rows), self.batch_size, step, (self.seed, 0))
        pool = self.target_pool
        target = sample(len(self.target_rows if pool is None else pool), self.batch_size, step, (self.seed, 1))
        target = target if pool is None else pool[target]
        share = self.batch_size // self.processes
        part = slice(self.rank * share, (self.rank + 1) * share)
        rows = (self.source_rows[source], self.target_rows[target], self.target_rows[target])
        drawn = (
            random_view(rows[view], self.image_size, self.augment, view == 2, (self.seed, 2 + view, step), part)
            for view in range(views)
        )
        return StepPlan(source, target, join(*drawn))
