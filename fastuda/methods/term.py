"""What a term is given, and what it must provide."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from fastuda.config import Fraction, NonNegative, Section
from fastuda.memory.search import Search
from fastuda.models.network import View
from fastuda.pipelines.plan import Views

TERMS: dict[str, type["Term"]] = {}


class Context(NamedTuple):
    """The sizes of the task, the kNN search, and how many processes compute each term."""

    classes: int
    source_images: int
    target_images: int
    batch_size: int
    search: Search
    processes: int = 1


class Outputs(NamedTuple):
    """One step's global batch. There is no field for target labels."""

    views: tuple[View, ...]
    source_labels: Tensor
    source_index: Tensor
    target_index: Tensor
    progress: Tensor  # from 0 to 1 over the run

    @property
    def source(self) -> View:
        return self.views[0]

    @property
    def weak(self) -> View:
        return self.views[1]

    @property
    def strong(self) -> View:
        return self.views[2]


class Embeddings(NamedTuple):
    """Unit-length z and the predictions p, a row an image."""

    z: Tensor
    p: Tensor


class Survey(NamedTuple):
    """Whole domains as the network sees them in eval mode. Each is computed when first asked for."""

    source_z: Callable[[], Tensor]
    target: Callable[[], Embeddings]


class TermOptions(Section):
    weight: NonNegative = 1.0
    start: Fraction | None = Field(None, description="fraction of the steps before it starts; default: warmup")

    @property
    def capturable(self) -> bool:
        """Whether the term is free of host reads, and so can be part of a CUDA graph."""
        return True


class Term(nn.Module):
    """Subclass as `class Mine(Term, name="mine")`. The first line of the docstring appears in `fastuda methods`."""

    name: ClassVar[str]
    Options: ClassVar[type[TermOptions]] = TermOptions
    # The terms that this one already contains.
    includes: ClassVar[tuple[str, ...]] = ()
    # The options whose defaults differ with a frozen backbone.
    frozen_defaults: ClassVar[Mapping[str, Any]] = {}
    views: Views = Views.WEAK_TARGET

    def __init_subclass__(cls, name: str) -> None:
        super().__init_subclass__()
        cls.name = name
        TERMS[name] = cls

    def __init__(self, options: Any, context: Context) -> None:
        super().__init__()
        self.options = options
        self.context = context

    def begin(self, survey: Survey) -> None:
        """Called once, just before the term's first step. State belongs in parameters and buffers."""

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """Named scalars. Their sum, times the term's weight, joins the loss. It must read nothing back to the host."""
        raise NotImplementedError
