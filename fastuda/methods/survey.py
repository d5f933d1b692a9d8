"""What a refresh may know: whole data sets, as the network sees them now."""

from collections.abc import Callable
from operator import call
from typing import Any, NamedTuple

from torch import Tensor

from fastuda.data.index import Integers
from fastuda.methods.fitting.neighbours import Problem


class Embeddings(NamedTuple):
    """Unit-length z and the predictions p, a row an image."""

    z: Tensor
    p: Tensor


def _nothing(positions: Integers) -> Problem:
    raise NotImplementedError("This survey has no features.")


class Survey(NamedTuple):
    """Each function passes its images through the network in eval mode, once, when it is first called."""

    source_z: Callable[[], Tensor]
    target: Callable[[], Embeddings]
    source_labels: Tensor
    # The backbone's features of those positions in the target, of a sample of the source and of any labelled images.
    problem: Callable[[Integers], Problem] = _nothing
    # Calls a function on one process, and gives all of them its result.
    once: Callable[[Callable[[], Any]], Any] = call
