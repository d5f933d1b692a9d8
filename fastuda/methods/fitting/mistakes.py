"""Learns from labelled target images only where the model gets them wrong.

Merely added to the source, they also teach that whatever looks like the target belongs to their classes.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastuda.data.index import UNLABELLED
from fastuda.methods.fitting.probe import centre_and_spread

LABEL_WORTH = 10  # of each label's cross-entropy, beside half the squared weights


def fit_to_mistakes(points: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the bias of what is to be added to `logits`. On average over the target, it adds nothing."""
    (centre, spread), known = centre_and_spread(points), labels != UNLABELLED
    given, logits, answers = (points[known] - centre) / spread, logits[known], one_hot(labels[known], logits.shape[1])
    weight = torch.zeros(points.shape[1], logits.shape[1])

    def loss() -> Tensor:  # scikit-learn's logistic regression cannot start from given logits
        log_p = torch.addmm(logits, given, weight).log_softmax(1)
        weight.grad = LABEL_WORTH * given.T @ (log_p.exp() - answers) + weight
        return weight.square().sum() / 2 - LABEL_WORTH * (answers * log_p).sum()

    torch.optim.LBFGS([weight], max_iter=50, history_size=10, line_search_fn="strong_wolfe").step(loss)
    return weight / spread, -centre @ weight / spread
