"""`fastuda.FeatureAdapter`: the method `auto` on arrays, as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from fastuda.evaluation.estimates import estimates, opinion_of
from fastuda.memory.graph import in_portions
from fastuda.memory.search import SEARCHES
from fastuda.methods.fitting.examples import Examples, even_sample
from fastuda.methods.fitting.neighbours import ROWS_AT_ONCE, Problem, bank_limit, fit_neighbour_head, source_limit


class FeatureAdapter(ClassifierMixin, BaseEstimator):
    """Adapts a classifier from labelled source features to unlabelled target features, such as a network's embeddings.

    It compares rows by their direction, and ignores their length. `knn` is `torch` or `faiss`. After `fit`, it has
    `classes_`, and for the target `class_shares_` and `estimated_accuracy_`, which is in percent.
    """

    def __init__(self, knn: str = "torch") -> None:
        self.knn = knn

    def fit(self, X: ArrayLike, y: ArrayLike, target_features: ArrayLike | None = None) -> Self:
        """`X` and `y` are the source's features and labels. Without `target_features`, the source is the target too."""
        if self.knn not in SEARCHES:
            raise ValueError(f"knn must be torch or faiss, not {self.knn!r}.")
        source, names = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(names)
        classes, labels = np.unique(names, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("The source has only one class, and needs two or more.")
        target = (
            source if target_features is None else validate_data(self, target_features, reset=False, dtype=np.float32)
        )

        random = np.random.default_rng(0)  # rows may come sorted, and the fit takes the first ones
        order = random.permutation(len(source))
        rows = order[even_sample(labels[order], source_limit(len(classes)))]
        examples = Examples.of(torch.from_numpy(source[rows]), torch.from_numpy(labels[rows]))
        sample = torch.from_numpy(target[random.permutation(len(target))[: bank_limit(len(classes))]])
        search = in_portions(SEARCHES[self.knn], torch.device("cpu"))
        # In float64, an image's probabilities do not depend on the batch that it comes in.
        self.head_ = fit_neighbour_head(Problem(len(classes), sample, search, examples)).double()
        found = estimates(opinion_of(self.head_, sample.double()), classes.tolist())
        self.classes_, self.estimated_accuracy_ = classes, found["estimated_accuracy"]
        self.class_shares_ = np.array(list(found["class_shares"].values()))
        return self

    @torch.no_grad()
    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """The largest in a row is the chance that its label is right."""
        check_is_fitted(self)
        features = validate_data(self, X, reset=False, dtype=np.float32)
        parts = np.split(features, range(ROWS_AT_ONCE, len(features), ROWS_AT_ONCE))
        return torch.cat([self._probabilities(torch.from_numpy(part.astype(np.float64))) for part in parts]).numpy()

    def _probabilities(self, features: Tensor) -> Tensor:
        evidence = self.head_.examine(features)
        return self.head_.probabilities(evidence.votes, self.head_.trust_in(evidence))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
