"""A method in stages: fastuda train --plugin new_method.py --method selftrain ..."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastuda.loaders.samplers import Sampler, shuffled
from fastuda.methods import SOURCE, STRONG, Context, Method, MethodOptions, Outputs, Stage, Survey, Update


class SelfTrain(Method, name="selftrain"):
    """The surer half of the target is labelled now and then, and trained on."""

    class Options(MethodOptions):
        refreshes: int = 5

    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.register_buffer("labels", torch.zeros(context.target_images, dtype=torch.int64))
        self.register_buffer("confidence", torch.zeros(context.target_images))

    def stages(self) -> list[Stage]:
        surer = replace(STRONG, sampler=self.surer_half)
        update = Update((SOURCE, surer), (self.source_loss, self.weighted(self)))
        return [self.warm_up(), Stage(self.adapting_steps, (update,), self.label, self.options.refreshes, adapts=True)]

    def label(self, survey: Survey) -> None:
        confidence, labels = survey.target().p.max(1)
        self.confidence.copy_(confidence)
        self.labels.copy_(labels)

    def surer_half(self) -> Sampler:
        return shuffled((self.confidence >= self.confidence.median()).nonzero()[:, 0].cpu().numpy())

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"cross_entropy": cross_entropy(outputs.strong.logits, self.labels[outputs.index["strong"]])}
