"""Draws a lopsided target evenly by its predicted classes.

NCL, MCC and others expect a batch to spread over the classes. On a long-tailed target they would split the large
classes to fill the small ones.
"""

import numpy as np

from fastuda.data.index import Integers

# The perplexity of the predicted classes over their number. On Office-31, balanced targets gave 0.82 and more after the
# warm-up, and long-tailed ones 0.77 and less.
LOPSIDED_BELOW = 0.8
DRAWS_AN_IMAGE = 4


def is_lopsided(predictions: Integers, classes: int) -> bool:
    shares = np.unique(predictions, return_counts=True)[1] / len(predictions)
    return bool(np.exp(-(shares * np.log(shares)).sum()) < LOPSIDED_BELOW * classes)


def balanced_pool(predictions: Integers, classes: int) -> Integers | None:
    """Positions in which each predicted class has an equal share, or None if the classes are even enough."""
    if not is_lopsided(predictions, classes):
        return None
    ends = np.cumsum(1 / np.bincount(predictions)[predictions])
    draws = DRAWS_AN_IMAGE * len(predictions)
    return np.searchsorted(ends, (np.arange(draws) + 0.5) * ends[-1] / draws)
