"""What a refresh may know: whole data sets, as the network sees them now."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Embeddings(NamedTuple):
    """Unit-length z and the predictions p, a row an image."""

    z: Tensor
    p: Tensor


class Survey(NamedTuple):
    """Each function passes its images through the network in eval mode, once, when it is first called."""

    source_z: Callable[[], Tensor]
    target: Callable[[], Embeddings]
    source_labels: Tensor
