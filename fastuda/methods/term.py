"""What a term is given, and what it must provide."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from fastuda.loaders.streams import Stream
from fastuda.memory.search import Search
from fastuda.methods.streams import Outputs, Views
from fastuda.methods.survey import Survey
from fastuda.models.network import Network
from fastuda.runtime.sections import Fraction, NonNegative, Section

TERMS: dict[str, type["Term"]] = {}


class Context(NamedTuple):
    """The task's sizes, the kNN search, and the network being trained, whose backbone does nothing if it is frozen."""

    classes: int
    source_images: int
    target_images: int
    batch_size: int
    search: Search
    network: Network
    steps: int
    label_smoothing: float = 0.0
    processes: int = 1
    labelled_images: int = 0  # of the target
    starts_trained: bool = True  # whether the backbone does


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

    def __init_subclass__(cls, name: str | None = None) -> None:
        """One without a name is a base for others."""
        super().__init_subclass__()
        if name:
            cls.name = name
            TERMS[name] = cls

    def __init__(self, options: Any, context: Context) -> None:
        super().__init__()
        self.options = options
        self.context = context

    @property
    def streams(self) -> tuple[Stream, ...]:
        """Those of `views`. A term may ask for streams of its own instead."""
        return self.views.streams

    @property
    def first_step(self) -> int:
        return int(min(round(self.options.start * self.context.steps), self.context.steps - 1))

    def weighted(self, loss: Callable[[Outputs], dict[str, Tensor]]) -> Callable[[Outputs], dict[str, Tensor]]:
        """`loss` as it joins an update: times the term's weight, and under the term's name."""
        return lambda outputs: {f"{self.name}.{key}": self.options.weight * each for key, each in loss(outputs).items()}

    def begin(self, survey: Survey) -> None:
        """Called once, just before the term's first step. State belongs in parameters and buffers."""

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """Named scalars. Their sum, times the term's weight, joins the loss. It must read nothing back to the host."""
        raise NotImplementedError
