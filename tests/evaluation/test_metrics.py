from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastuda.evaluation.collapse import find_collapse
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.scores import label_free_scores


@given(st.integers(0, 1000))
def test_a_tally_in_batches_equals_the_definitions(seed):
    random = np.random.default_rng(seed)
    p, labels = random.dirichlet(np.ones(4), 60), random.choice([-1, 0, 2, 3, 4], 60)  # 1 is absent, and 4 unknown
    tally = Tally(tuple("abcde"), 4)
    for part in np.array_split(np.arange(60), 3):
        tally.add(torch.from_numpy(p[part]), labels[part])
    present = sorted(set(labels) - {-1})
    right, centres = 100.0 * (p.argmax(1) == labels), [p[labels == label].mean(0) for label in present]
    expected = {
        "accuracy": right[labels >= 0].mean(),
        "mean_class_accuracy": np.mean([right[labels == label].mean() for label in present]),
        "intra_class_variance": np.mean([p[labels == label].var(0).sum() for label in present]),
        "inter_class_variance": np.mean([((a - b) ** 2).sum() for a in centres for b in centres if a is not b]),
    }
    assert {name: tally.metrics()[name] for name in expected} == pytest.approx(expected)


def test_scores_of_perfect_predictions():
    p = torch.eye(4).repeat(5, 1)
    assert label_free_scores(p) == pytest.approx(
        {"information": np.log(4), "nuclear_norm": 5**0.5, "neighborhood_density": np.log(4)}, rel=1e-4
    )


@pytest.mark.parametrize(
    ("counts", "source_accuracy", "message"),
    [
        ([10] * 31, 95, None),
        ([70, 30], 95, None),
        ([97, 3], 95, "97% of the target's predictions fall in 1 of 2"),
        ([100] * 3 + [1] * 28, 95, "3 of 31"),
        ([10] * 31, 60, "fell from 90% to 60%"),
    ],
)
def test_collapse(counts, source_accuracy, message):
    after = SimpleNamespace(class_counts=torch.tensor(counts), source_accuracy=source_accuracy)
    found = find_collapse(SimpleNamespace(source_accuracy=90), after)
    assert message in found if message else found is None
