from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastuda.kernels.augment_codes import Op
from fastuda.loaders.plan import AugmentConfig, operation_arguments
from fastuda.loaders.samplers import by_class, shuffled
from fastuda.loaders.streams import Planner, Stream
from fastuda.methods.rebalance import balanced_pool
from fastuda.methods.streams import WEAK, Views, datasets


def planner(seed=0, batch=8, size=28, rank=0, processes=1, **augment):
    return Planner(
        datasets(np.arange(50), np.arange(50, 70)), batch, size, AugmentConfig(**augment), seed, rank, processes
    )


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_plan_depends_on_seed_and_step_alone():
    used = planner()
    for step in range(9):
        used.over(Views.STRONG_TARGET.streams)(step)
    plan = used.over(Views.STRONG_TARGET.streams)(4).plan
    assert same(plan, planner().over(Views.STRONG_TARGET.streams)(4).plan)
    assert not same(plan, planner(seed=1).over(Views.STRONG_TARGET.streams)(4).plan)
    assert not same(plan, used.over(Views.STRONG_TARGET.streams)(5).plan)
    assert np.array_equal(plan.crops[:8], used.over(Views.SOURCE.streams)(4).plan.crops)


@given(st.integers(1, 40), st.integers(2, 50))
def test_each_epoch_shows_each_image_once(count, batch):
    drawn = np.concatenate([shuffled(np.arange(count))((0,), step, batch) for step in range(count)])
    assert (np.sort(drawn.reshape(batch, count)) == np.arange(count)).all()


@given(st.sampled_from([2, 4, 8]), st.integers(0, 10**6))
def test_the_ranks_shares_make_up_the_global_plan(processes, step):
    def views(**share):
        plan = planner(**share).over(Views.STRONG_TARGET.streams)(step).plan
        return plan._replace(owners=plan.rows[plan.owners])

    whole, shares = views(), [views(rank=rank, processes=processes) for rank in range(processes)]
    for field, parts in zip(whole, zip(*shares, strict=True), strict=True):
        views = len(field) // 8
        assert np.array_equal(np.hstack([part.reshape(views, -1) for part in parts]).ravel(), field.ravel())


def test_the_draws_follow_the_recipe():
    plan = planner(batch=7000, size=224).over(Views.STRONG_TARGET.streams)(0).plan
    assert plan.crops.min(0).tolist() == [0, 0, 0]
    assert plan.crops.max(0).tolist() == [32, 32, 1]
    shares = np.bincount(plan.ops.ravel()) / plan.ops.size
    assert shares == pytest.approx([1 / 2 + 1 / 28] + [1 / 28] * 13, abs=0.01)
    assert sorted(set(plan.amounts[plan.ops == Op.COLOR])) == pytest.approx(0.05 + 0.09 * np.arange(1, 10))
    assert (plan.cutouts[:, 2:] - plan.cutouts[:, :2]).max() == 16
    fixed = planner(size=224, crop="center", flip=False).over(Views.STRONG_TARGET.streams)(0).plan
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


def test_only_an_uneven_target_is_rebalanced():
    assert balanced_pool(np.repeat([0, 1, 2], [12, 10, 8]), 3).tolist() == list(range(30))
    predictions = np.repeat([0, 1, 3], [15, 4, 1])
    pool = balanced_pool(predictions, 4)
    assert set(pool) == set(range(20))
    positions, plan = planner(batch=80).over([replace(WEAK, sampler=lambda: shuffled(pool))])(0)
    assert np.bincount(predictions[positions["weak"]]) == pytest.approx([80 / 3, 80 / 3, 0, 80 / 3], abs=1)
    assert np.array_equal(plan.rows, 50 + positions["weak"])


def test_streams_share_images_unless_they_have_a_sampler_of_their_own():
    others = [Stream("again", "target"), Stream("own", "target", sampler=lambda: shuffled(np.arange(5)))]
    positions, plan = planner().over([WEAK, *others])(3)
    assert np.array_equal(positions["again"], positions["weak"])
    assert not np.array_equal(plan.crops[:8], plan.crops[8:16])
    assert set(positions["own"]) <= set(range(5))
    assert len(plan.rows) == 16
    assert np.array_equal(plan.rows[plan.owners], 50 + np.concatenate(list(positions.values())))


@given(st.integers(1, 12), st.integers(2, 40), st.integers(1, 5), st.integers(0, 10**6))
def test_class_aware_batches_have_the_same_classes_in_both_data_sets(classes, batch, per_class, step):
    random, kept = np.random.default_rng(step), np.arange(classes) * 2
    sets = [random.permutation(np.r_[np.arange(24), random.integers(-1, 24, size)]) for size in (0, 200)]
    drawn = [by_class(labels, kept, per_class)((7, number), step, batch) for number, labels in enumerate(sets)]
    first, second = (labels[positions] for labels, positions in zip(sets, drawn, strict=True))
    assert np.array_equal(first, second)
    assert len(first) == batch
    assert set(first) <= set(kept)
    counts = np.unique_counts(first).counts
    assert len(counts) == min(classes, max(batch // per_class, 2))
    assert np.ptp(counts) <= 1
