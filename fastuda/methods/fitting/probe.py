"""The source-only model: logistic regression with the classes weighted evenly."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.methods.fitting.examples import Examples
from fastuda.models.fitted_heads import ProbeHead

PENALTY = 1 / 2500  # beside the mean loss, for points that have a mean squared length of 1
LEAST_SPREAD = 1e-3


def centre_and_spread(units: Tensor) -> tuple[Tensor, Tensor]:
    centre = units.mean(0)
    return centre, (units - centre).square().sum(1).mean().sqrt().clamp_min(LEAST_SPREAD)


def logistic_regression(examples: Examples) -> tuple[Tensor, Tensor]:
    """The weight, as width x classes, and the bias."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    shares = examples.class_shares()
    # The default penalty is 1 beside the weighted sum of the losses, in every version of scikit-learn.
    weights = shares / (shares.sum() * PENALTY)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(max_iter=300).fit(
            examples.features.numpy(), examples.labels.numpy(), weights.numpy()
        )
    weight, bias = (torch.from_numpy(each).float() for each in (fitted.coef_, fitted.intercept_))
    if len(bias) == 1:  # with two classes, it gives the difference of their logits
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return weight.T, bias


def fit_probe(source: Examples, given: Examples | None, classes: int) -> ProbeHead:
    examples = source.joined_by(given)
    units = normalize(examples.features, dim=1)
    centre, spread = centre_and_spread(units)
    weight, bias = logistic_regression(examples._replace(features=units.sub_(centre).div_(spread)))
    head = ProbeHead(units.shape[1], classes)
    head.probe.set(weight / spread, bias - centre @ weight / spread)
    return head
