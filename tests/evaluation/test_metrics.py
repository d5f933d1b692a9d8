from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastuda.evaluation.collapse import find_collapse
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.scores import density_ratio, dev_risk, label_free_scores
from fastuda.methods import Embeddings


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
    scores = label_free_scores(Embeddings(p, p), p, Embeddings(p[:0], p[:0]), torch.zeros(0))
    assert scores.pop("dev") is None
    assert scores == pytest.approx(
        {"information": np.log(4), "nuclear_norm": 5**0.5, "neighborhood_density": np.log(4)}, rel=1e-4
    )


def test_dev_estimates_the_loss_under_covariate_shift():
    torch.manual_seed(0)
    source, held_out, target = torch.randn(2000, 1), torch.randn(5000, 1), torch.randn(4000, 1) + 0.5
    ratios = density_ratio(source, target, held_out)
    torch.testing.assert_close(ratios, (0.5 * held_out[:, 0].double() - 0.125).exp(), rtol=0.25, atol=0)
    losses = (held_out[:, 0] > 0).double()
    assert dev_risk(losses, ratios) == pytest.approx(0.69, abs=0.03)
    eta = -np.cov(ratios * losses, ratios)[0, 1] / ratios.var()
    assert dev_risk(losses, ratios) == pytest.approx((ratios * losses).mean() + eta * (ratios.mean() - 1))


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
