import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastuda.config import AugmentConfig
from fastuda.kernels.operations import Op
from fastuda.pipelines.plan import Planner, Views, operation_arguments, sample
from fastuda.pipelines.rebalance import balanced_pool


def planner(seed=0, batch=8, size=28, rank=0, processes=1, **augment):
    return Planner(np.arange(50), np.arange(50, 70), batch, size, AugmentConfig(**augment), seed, rank, processes)


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_plan_depends_on_seed_and_step_alone():
    used = planner()
    for step in range(9):
        used.step(step, Views.STRONG_TARGET)
    plan = used.step(4, Views.STRONG_TARGET).plan
    assert same(plan, planner().step(4, Views.STRONG_TARGET).plan)
    assert not same(plan, planner(seed=1).step(4, Views.STRONG_TARGET).plan)
    assert not same(plan, used.step(5, Views.STRONG_TARGET).plan)
    assert np.array_equal(plan.crops[:8], used.step(4, Views.SOURCE).plan.crops)


@given(st.integers(1, 40), st.integers(2, 50))
def test_each_epoch_shows_each_image_once(count, batch):
    drawn = np.concatenate([sample(count, batch, step, (0,)) for step in range(count)])
    assert (np.sort(drawn.reshape(batch, count)) == np.arange(count)).all()


@given(st.sampled_from([2, 4, 8]), st.integers(0, 10**6))
def test_the_ranks_shares_make_up_the_global_plan(processes, step):
    whole = planner().step(step, Views.STRONG_TARGET).plan
    shares = [planner(rank=rank, processes=processes).step(step, Views.STRONG_TARGET).plan for rank in range(processes)]
    for field, parts in zip(whole, zip(*shares, strict=True), strict=True):
        views = len(field) // 8
        assert np.array_equal(np.hstack([part.reshape(views, -1) for part in parts]).ravel(), field.ravel())


def test_the_draws_follow_the_recipe():
    plan = planner(batch=7000, size=224).step(0, Views.STRONG_TARGET).plan
    assert plan.crops.min(0).tolist() == [0, 0, 0]
    assert plan.crops.max(0).tolist() == [32, 32, 1]
    shares = np.bincount(plan.ops.ravel()) / plan.ops.size
    assert shares == pytest.approx([1 / 2 + 1 / 28] + [1 / 28] * 13, abs=0.01)
    assert sorted(set(plan.amounts[plan.ops == Op.COLOR])) == pytest.approx(0.05 + 0.09 * np.arange(1, 10))
    assert (plan.cutouts[:, 2:] - plan.cutouts[:, :2]).max() == 16
    fixed = planner(size=224, crop="center", flip=False).step(0, Views.STRONG_TARGET).plan
    assert (fixed.crops == [16, 16, 0]).all()


def test_levels_become_the_stated_magnitudes():
    levels = np.arange(1, 10)

    def at(op):
        return operation_arguments(np.full(9, op), levels, np.ones(9, int), 200)

    assert [int(mask).bit_count() for mask in at(Op.POSTERIZE)[0]] == [4, 4, 5, 5, 6, 6, 6, 7, 7]
    assert at(Op.SOLARIZE)[0].tolist() == [231, 205, 180, 154, 128, 103, 77, 52, 26]
    assert np.degrees(np.arcsin(at(Op.ROTATE)[1][:, 3])) == pytest.approx(3 * levels, abs=0.05)
    assert at(Op.SHEAR_X)[1][:, 1] == pytest.approx(0.03 * levels, abs=1e-3)
    assert at(Op.TRANSLATE_Y)[1][:, 5] == pytest.approx(6 * levels, abs=1e-3)
    assert at(Op.ROTATE)[1].reshape(9, 2, 3) @ [100, 100, 1] == pytest.approx(100, abs=1e-3)


def test_only_a_lopsided_target_is_rebalanced():
    assert balanced_pool(np.repeat([0, 1, 2], [12, 10, 8]), 3) is None
    predictions = np.repeat([0, 1, 3], [15, 4, 1])
    pool = balanced_pool(predictions, 4)
    assert set(pool) == set(range(20))
    drawn = planner(batch=80)._replace(target_pool=pool).step(0, Views.WEAK_TARGET)
    assert np.bincount(predictions[drawn.target]) == pytest.approx([80 / 3, 80 / 3, 0, 80 / 3], abs=1)
    assert np.array_equal(drawn.plan.rows[80:], 50 + drawn.target)
