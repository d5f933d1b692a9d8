"""A method that lays out its own stages."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import field_validator
from torch import nn

from fastuda.methods.stage import Loss, Stage, Update, source_loss
from fastuda.methods.streams import SOURCE
from fastuda.methods.term import Term, TermOptions
from fastuda.models.network import Head


class MethodOptions(TermOptions):
    @field_validator("start")
    @classmethod
    def _follows_a_warm_up(cls, start: float | None) -> float | None:
        if start == 0:
            raise ValueError("this method starts from a model trained on the source, so warmup must be above 0")
        return start


class Method(Term):
    """Subclass as `class Mine(Method, name="mine")`. It has options and state as a term does, but joins no other."""

    Options: ClassVar[type[TermOptions]] = MethodOptions
    # The run's settings whose defaults differ for this method.
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    # Makes the network's head, from the backbone's width and the number of classes.
    head_kind: ClassVar[type[nn.Module]] = Head

    def stages(self) -> list[Stage]:
        raise NotImplementedError

    @property
    def first_step(self) -> int:
        return max(super().first_step, 1)

    @property
    def source_loss(self) -> Loss:
        return source_loss(self.context.label_smoothing)

    @property
    def adapting_steps(self) -> range:
        return range(self.first_step, self.context.steps)

    def warm_up(self, *losses: Loss) -> Stage:
        """The steps before those, which train on the source's cross-entropy and any further `losses`."""
        return Stage(range(self.first_step), (Update((SOURCE,), (self.source_loss, *losses)),))
