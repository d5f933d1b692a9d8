"""Stages and updates: all that the engine knows about a method."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastuda.loaders.streams import Stream
from fastuda.losses.plain import information
from fastuda.methods.streams import SOURCE, WEAK, Outputs
from fastuda.methods.survey import Survey

Values = dict[str, Tensor]
Loss = Callable[[Outputs], Values]


@dataclass(frozen=True, eq=False)
class Update:
    """One backward pass, on the sum of the `losses`. It `changes` only those modules, or by default everything."""

    streams: tuple[Stream, ...]
    losses: tuple[Loss, ...]
    changes: tuple[nn.Module, ...] | None = None
    repeat: int = 1

    @cached_property
    def parameters(self) -> list[nn.Parameter] | None:
        if self.changes is None:
            return None
        return [each for module in self.changes for each in module.parameters() if each.requires_grad]

    def watched(self, outputs: Outputs) -> Values:
        """Figures for the log that are no part of the loss."""
        values = {}
        if SOURCE.name in outputs.views:
            values["source_accuracy"] = 100 * (outputs.source.logits.argmax(1) == outputs.source_labels).float().mean()
        if WEAK.name in outputs.views:
            values["target_information"] = information(outputs.weak.p.detach())
        return values


@dataclass(frozen=True, eq=False)
class Stage:
    """Each of its `steps` takes the `updates` in turn, on the same batches. With no steps, it is its refresh alone.

    `refresh` is called before the first step, and `refreshes` times in all, evenly spaced. `adapts` marks the stages
    that learn from the target: the report compares the model before the first of them with the final one.
    """

    steps: range
    updates: tuple[Update, ...] = ()
    refresh: Callable[[Survey], None] | None = None
    refreshes: int = 1
    adapts: bool = False

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """In the order in which loaders make their views."""
        named = {stream.name: stream for update in self.updates for stream in update.streams}
        return tuple(sorted(named.values(), key=lambda stream: stream.strong))

    def stretches(self) -> list[range]:
        """The steps that follow each refresh."""
        count = max(min(self.refreshes, len(self.steps)), 1)
        edges = (self.steps.start + number * len(self.steps) // count for number in range(count + 1))
        return [range(*pair) for pair in pairwise(edges)]


def source_loss(smoothing: float) -> Loss:
    def loss(outputs: Outputs) -> Values:
        return {"source": cross_entropy(outputs.source.logits, outputs.source_labels, label_smoothing=smoothing)}

    return loss
