"""The closed-form fits, on generated features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastuda
from fastuda.evaluation.estimates import opinion_of
from fastuda.evaluation.suggestions import most_worth_labelling
from fastuda.memory.graph import Graph
from fastuda.memory.search import torch_search
from fastuda.methods import Context, Outputs
from fastuda.methods.auto import Auto
from fastuda.methods.fitting.examples import Examples, even_sample
from fastuda.methods.fitting.mistakes import fit_to_mistakes
from fastuda.methods.fitting.mixture import fit_correction
from fastuda.methods.fitting.neighbours import Problem, fit_neighbour_head
from fastuda.methods.fitting.probe import fit_probe
from fastuda.models.network import Network
from tests.formulas import unit
from tests.support import needs_faiss

WIDTH = 48


def domains(counts, seed=0, classes=None, shift=0.7, noise=1.2):
    """Clusters that each move their own way. The target has these `counts`, and the source the first `classes`."""
    random = torch.Generator().manual_seed(seed)
    classes = classes or len(counts)
    centres, moves = torch.randn(2, len(counts), WIDTH, generator=random)
    moves = shift * (moves + centres[0])  # and all towards the first class
    labels, truth = torch.arange(classes).repeat(40), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    source = centres[labels] + noise * torch.randn(len(labels), WIDTH, generator=random)
    target = (centres + moves)[truth] + noise * torch.randn(len(truth), WIDTH, generator=random)
    return Problem(classes, target, torch_search, Examples.of(source, labels)), truth


def accuracy(head, problem, truth):
    return float((head(problem.target).p.argmax(1) == truth).float().mean())


@pytest.mark.parametrize("classes", [2, 5])
def test_the_probe_is_logistic_regression_with_even_classes(classes):
    problem, _ = domains([9] * classes)
    source = problem.source.taking(torch.arange(30 * classes)[torch.arange(30 * classes) % 7 != 0][: -classes - 1])
    rows, target = unit(source.features.double()).numpy(), unit(problem.target.double()).numpy()
    centre, spread = rows.mean(0), rows.var(0).sum() ** 0.5
    plain = LogisticRegression(alpha=len(rows) / 2500, class_weight="balanced", max_iter=1000)
    expected = plain.fit((rows - centre) / spread, source.labels).predict_proba((target - centre) / spread)
    assert fit_probe(source, None, classes)(problem.target).p.numpy() == pytest.approx(expected, abs=2e-3)


@given(st.integers(0, 100), st.integers(1, 30))
def test_smoothing_equals_its_dense_form(seed, images):
    random = torch.Generator().manual_seed(seed)
    units, values = unit(torch.randn(images, 6, generator=random)), torch.rand(images, 3, generator=random)
    distances = (1 - units.double() @ units.double().T).clamp_min(1e-3)
    ranks = distances.fill_diagonal_(0).argsort(1).argsort(1)
    reach = distances[ranks == min(2, images - 1)].clamp_min(1e-3)
    edges = ((reach[:, None] * reach).sqrt() / distances).clamp_max(1) ** 3 * ((ranks >= 1) & (ranks <= 5))
    edges, expected = (edges + edges.T) / 2, values.double()
    for _ in range(8):
        expected = (values + edges @ expected) / (1 + edges.sum(1, keepdim=True))
    torch.testing.assert_close(Graph.of(units, torch_search).smooth(values).double(), expected, rtol=1e-3, atol=1e-4)


def test_autos_loss():
    problem, _ = domains([6, 6, 6])
    head = fit_neighbour_head(problem)
    state = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    auto = Auto(Auto.Options(start=0), Context(3, 120, 18, 4, torch_search, Network(torch.nn.Identity(), head), 9))
    head.train().load_state_dict(state)
    features, rows = problem.target[:4].clone().requires_grad_(), torch.tensor([17, 0, 3, 3])
    (found,) = auto(Outputs({"strong": head(features)}, {"strong": rows}, {}, torch.tensor(0.5))).values()

    stored = {name: tensor.double() for name, tensor in state.items()}
    points = unit(features.double()) @ stored["space.weight"] + stored["space.bias"]
    logits = points @ (2 * stored["probe.weight"] + stored["correction.weight"])
    log_p = (logits + 2 * stored["probe.bias"] + stored["correction.bias"]).softmax(1).log()
    votes = stored["votes"][rows] ** 2
    exact = -(stored["trust"][rows].sigmoid() * votes / votes.sum(1, keepdim=True) * log_p).sum(1).mean()
    torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, features)[0] for each in (found, exact)), rtol=1e-3, atol=1e-5
    )


def test_the_fit_to_mistakes_is_at_its_minimum():
    random = torch.Generator().manual_seed(0)
    points, logits = torch.randn(30, 5, generator=random) + 1, torch.randn(30, 3, generator=random)
    weight, bias = fit_to_mistakes(points, logits, torch.tensor([0, 1, 2, 2] + [-1] * 26))
    assert (points @ weight + bias).mean(0).abs().max() < 1e-4
    centred = points.double() - points.double().mean(0)
    spread = centred.square().sum(1).mean().sqrt()
    own = (weight.double() * spread).requires_grad_()
    log_p = (logits + centred / spread @ own).log_softmax(1)
    (gradient,) = torch.autograd.grad(own.square().sum() / 2 - 10 * log_p[range(4), [0, 1, 2, 2]].sum(), own)
    assert gradient.norm() < 0.01 * own.norm()


def correction(pull, distance=0.0):
    """The neighbours all vote for the first class, with this share of the say. Also gives the probe's logits."""
    problem, _ = domains([30] * 6)
    probe, first = fit_probe(problem.source, None, 6).probe, torch.eye(6)[0]
    source = problem.source._replace(features=unit(problem.source.features))
    unseen = torch.linalg.svd(probe.weight).U[:, -1]  # a move this way changes no logit
    target = unit(problem.target) + distance * unseen
    return *fit_correction(target, probe(target), lambda votes: votes.lerp(first, pull), source, probe), probe(target)


def test_a_correction_that_overturns_most_labels_is_dropped():
    assert all(each.any() for each in correction(0.1)[:2])
    assert not any(each.any() for each in correction(0.7)[:2])


def test_where_that_happens_to_a_remote_target_the_shift_is_blamed():
    assert correction(0.1, distance=1)[0].any()
    weight, bias, logits = correction(0.7, distance=1)
    assert not weight.any()
    torch.testing.assert_close((2 * logits + bias).mean(0), 0.45 * 2 * logits.mean(0))


def test_a_near_target_may_be_all_of_one_class():
    for seed in range(4):
        problem, truth = domains([0, 0, 60, 0, 0, 0], seed, shift=0.3)
        assert accuracy(fit_neighbour_head(problem), problem, truth) > 0.95


SHAPES = {
    "even": [30] * 6,
    "long tail": [80, 40, 20, 10, 6, 4],
    "absent": [0, 0, 60, 0, 60, 0],
    "dominant": [7, 7, 120, 7, 7, 7],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_gains_and_finds_the_shares(shape):
    gains, misplaced = [], []
    for seed in range(4):
        problem, truth = domains(SHAPES[shape], seed)
        head, probe = fit_neighbour_head(problem), fit_probe(problem.source, None, problem.classes)
        gains.append(accuracy(head, problem, truth) - accuracy(probe, problem, truth))
        shares = opinion_of(head, problem.target).shares
        misplaced.append(float((shares - truth.bincount(minlength=6) / len(truth)).abs().sum()) / 2)
    assert np.mean(gains) > 0.03
    assert np.median(misplaced) < 0.1


def test_confidence_is_lower_for_strangers_in_the_target_and_for_new_ones():
    problem, truth = domains([30] * 6, classes=4, shift=0.3, noise=0.9)
    known = truth < 4
    for target in (problem.target, problem.target[known]):
        confidence = fit_neighbour_head(Problem(4, target, torch_search, problem.source))(problem.target).p.amax(1)
        assert roc_auc_score(known, confidence) > 0.9
        assert confidence[known].mean() > 0.98 > 0.95 > confidence[~known].mean()


def test_labels_mend_a_class_that_was_mistaken_and_the_estimate():
    problem, truth = domains([30] * 4, shift=0.2, noise=0.9)
    truth = torch.tensor([1, 0, 2, 3])[truth]  # nothing but labels can show this
    chosen = torch.arange(120) % 10 == 0
    rest = Problem(4, problem.target[~chosen], torch_search, problem.source)
    taught = fit_neighbour_head(Problem(**vars(rest) | {"given": Examples.of(problem.target[chosen], truth[chosen])}))
    assert accuracy(fit_neighbour_head(rest), rest, truth[~chosen]) == 0.5
    assert accuracy(taught, rest, truth[~chosen]) > 0.9

    noise = torch.randint(4, (120,), generator=torch.Generator().manual_seed(0))
    chosen = torch.arange(120) % 2 == 0
    given = Examples.of(problem.target[chosen], noise[chosen])
    doubting = fit_neighbour_head(Problem(4, problem.target[~chosen], torch_search, problem.source, given))
    assert opinion_of(doubting, problem.target[~chosen]).chances.mean() < 0.6


def test_suggestions_go_to_doubt_and_spread_over_it():
    points = torch.eye(4).repeat_interleave(10, 0) + 0.01 * torch.randn(
        40, 4, generator=torch.Generator().manual_seed(0)
    )
    picks = most_worth_labelling(points, torch.tensor([0.99, 0.5, 0.2, 0.9]).repeat_interleave(10), 99)
    assert [pick // 10 for pick in picks[:3]] == [2, 1, 3]
    assert sorted(picks) == list(range(40))


def test_a_large_source_does_not_drown_a_small_one():
    labels, origins = np.array([0, 1] * 51), np.array([0] * 100 + [1] * 2)
    assert even_sample(labels, 6, origins).tolist() == [0, 1, 2, 3, 100, 101]
    shares = Examples.of(torch.zeros(102, 1), torch.from_numpy(labels), torch.from_numpy(origins)).class_shares()
    assert shares[-2:].tolist() == pytest.approx([0.5, 0.5])


@given(st.integers(0, 100), st.integers(1, 9), st.integers(1, 5), st.sampled_from([0, 1e-6, 1, 1e6]), st.booleans())
def test_any_features_give_probabilities(seed, images, width, scale, positive):
    features = scale * torch.randn(images + 3, width, generator=torch.Generator().manual_seed(seed))
    source, target = (features.abs() if positive else features).split([3, images])
    given = Examples.of(target[:1], torch.tensor([2])) if seed % 2 else None
    p = fit_neighbour_head(Problem(3, target, torch_search, Examples.of(source, torch.arange(3)), given))(features).p
    torch.testing.assert_close(p.sum(1), torch.ones(len(p)))


@parametrize_with_checks([fastuda.FeatureAdapter()])
def test_the_adapter_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("knn", ["torch", pytest.param("faiss", marks=needs_faiss)])
def test_the_adapter_is_auto_on_arrays(knn):
    problem, truth = domains(SHAPES["long tail"])
    names = np.array(list("uvwxyz"))
    adapter = fastuda.FeatureAdapter(knn).fit(problem.source.features, names[problem.source.labels], problem.target)
    expected = fit_neighbour_head(problem)(problem.target).p
    assert adapter.predict_proba(problem.target) == pytest.approx(expected.numpy(), abs=0.02)
    assert adapter.score(problem.target, names[truth]) == pytest.approx(
        float((expected.argmax(1) == truth).float().mean())
    )
    assert adapter.estimated_accuracy_ == pytest.approx(100 * float(expected.amax(1).mean()), abs=1)
