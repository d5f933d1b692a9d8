"""Accuracy, the H-score and LeCo's measure of smoothness, accumulated batch by batch."""

from collections import Counter
from statistics import harmonic_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastuda.data.index import UNLABELLED, Integers
from fastuda.evaluation.predictions import doubtful


class Tally:
    """`names` starts with the model's `classes`; an image of a later class can only be an error."""

    def __init__(self, names: tuple[str, ...], classes: int) -> None:
        self.names, self.classes = names, classes
        # By true class: those of the model's that are right and not abstained on, and the others that are abstained on.
        self.handled = torch.zeros(len(names), dtype=torch.float64)
        self.pairs: Counter[tuple[int, int]] = Counter()
        self.sums = torch.from_numpy(np.zeros((len(names), classes)))  # NumPy's zeros take no memory until written
        self.squares = torch.zeros(len(names), dtype=torch.float64)

    def add(self, p: Tensor, labels: Integers) -> None:
        rows = 1 + 2**22 // p.shape[1]
        for part, truth in zip(p.split(rows), torch.from_numpy(labels).split(rows), strict=True):
            known = truth != UNLABELLED
            part, truth = part.cpu().double()[known], truth[known]
            self.pairs.update(zip(truth.tolist(), part.argmax(1).tolist(), strict=True))
            right = torch.where(doubtful(part), truth >= self.classes, part.argmax(1) == truth)
            self.handled.index_add_(0, truth, right.double())
            self.sums.index_add_(0, truth, part)
            self.squares.index_add_(0, truth, part.square().sum(1))

    def confusion(self) -> Tensor:
        """Rows of true class, predicted class and count."""
        return torch.tensor([[*pair, count] for pair, count in sorted(self.pairs.items())])

    def _h_score(self, counts: Tensor) -> float | None:
        """The harmonic mean of the known classes' mean accuracy and the share of the other images abstained on."""
        known = (self.handled / counts)[: self.classes].nanmean()
        unknown = self.handled[self.classes :].sum() / counts[self.classes :].sum()
        return None if (known + unknown).isnan() else 100 * harmonic_mean([float(known), float(unknown)])

    def metrics(self) -> dict[str, Any]:
        truth, _, amounts = self.confusion().T
        counts = torch.bincount(truth, amounts.double(), len(self.names))
        present = counts.nonzero().flatten().tolist()
        by_class = {self.names[label]: 100 * self.pairs[label, label] / float(counts[label]) for label in present}
        centres = self.sums[present] / counts[present, None]
        spread = self.squares[present] / counts[present] - centres.square().sum(1)
        # The mean squared distance between two different centres is twice their unbiased variance.
        between = 2 * float(centres.var(0).sum()) if len(present) > 1 else None
        return {
            "accuracy": 100 * sum(self.pairs[label, label] for label in present) / int(counts.sum()),
            "mean_class_accuracy": sum(by_class.values()) / len(by_class),
            "class_accuracy": by_class,
            "h_score": self._h_score(counts),
            "labelled_images": int(counts.sum()),
            "intra_class_variance": float(spread.clamp_min(0).mean()),
            "inter_class_variance": between,
        }
