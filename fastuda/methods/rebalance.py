"""Draws an uneven target evenly by its predicted classes.

NCL, MCC and others expect a batch to spread over the classes. On a long-tailed target they would split the large
classes to fill the small ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fastuda.data.index import Integers
from fastuda.loaders.samplers import Sampler, even_pool, shuffled
from fastuda.loaders.streams import Stream
from fastuda.methods.stage import Stage
from fastuda.methods.streams import WEAK
from fastuda.methods.survey import Survey
from fastuda.methods.term import Context
from fastuda.runtime.console import say
from fastuda.runtime.errors import FastudaError

# The perplexity of the predicted classes over their number. On Office-31, balanced targets gave 0.82 and more after the
# warm-up, and long-tailed ones 0.77 and less.
UNEVEN_BELOW = 0.8


def is_uneven(predictions: Integers, classes: int) -> bool:
    shares = np.unique(predictions, return_counts=True)[1] / len(predictions)
    return bool(np.exp(-(shares * np.log(shares)).sum()) < UNEVEN_BELOW * classes)


def balanced_pool(predictions: Integers, classes: int) -> Integers:
    """Positions in which each predicted class has an equal share. If they are even enough, each position once."""
    return even_pool(predictions) if is_uneven(predictions, classes) else np.arange(len(predictions))


class Rebalance(nn.Module):
    predictions: Tensor  # of the model that the warm-up gave, or -1

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.classes = context.classes
        self.register_buffer("predictions", torch.full((context.target_images,), -1))

    def applied_to(self, stages: list[Stage]) -> list[Stage]:
        """Without a warm-up there are no predictions to go by."""
        if stages[0].adapts:
            return stages
        return [self._balanced(stage) if stage.adapts else stage for stage in stages]

    def _balanced(self, stage: Stage) -> Stage:
        updates = tuple(replace(each, streams=tuple(map(self._drawn_evenly, each.streams))) for each in stage.updates)
        return replace(stage, updates=updates, refresh=partial(self._observe, stage.refresh))

    def _drawn_evenly(self, stream: Stream) -> Stream:
        if stream.data != WEAK.data:
            return stream
        if stream.sampler:
            raise FastudaError("rebalance would have no effect, as this method draws its own target batches.")
        return replace(stream, sampler=self._sampler)

    def _observe(self, refresh: Callable[[Survey], None] | None, survey: Survey) -> None:
        if self.predictions[0] < 0:
            self.predictions.copy_(survey.target().p.argmax(1))
            if is_uneven(self.predictions.cpu().numpy(), self.classes):
                say("The target's predicted classes are uneven, so its batches are drawn evenly from them.")
        if refresh:
            refresh(survey)

    def _sampler(self) -> Sampler:
        return shuffled(balanced_pool(self.predictions.cpu().numpy(), self.classes))
