"""Tzeng, Hoffman, Saenko and Darrell, "Adversarial Discriminative Domain Adaptation", CVPR 2017."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastuda.methods import SOURCE, WEAK, Context, Method, MethodOptions, Outputs, Stage, Survey, Update
from fastuda.methods.terms.dann import domain_losses
from fastuda.models.adversary import discriminator
from fastuda.models.backbone import copy_of
from fastuda.models.network import EMBEDDING


class ADDA(Method, name="adda"):
    """An encoder for the target learns to pass for the source's encoder, which stays fixed, as the classifier does."""

    def __init__(self, options: MethodOptions, context: Context) -> None:
        super().__init__(options, context)
        self.discriminator = discriminator(EMBEDDING)
        # The network that is trained and saved is the target's.
        self.source_network = copy_of(context.network).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.source_network.eval()
        return self

    def stages(self) -> list[Stage]:
        source = replace(SOURCE, network=self.source_network, gradient=False)
        updates = (
            Update((source, WEAK), (self.discrimination,), changes=(self.discriminator,)),
            Update((WEAK,), (self.weighted(self),), changes=self.context.network.below_classifier()),
        )
        return [self.warm_up(), Stage(self.adapting_steps, updates, self.keep_source_network, adapts=True)]

    def keep_source_network(self, survey: Survey) -> None:
        self.source_network.load_state_dict(self.context.network.state_dict())

    def discrimination(self, outputs: Outputs) -> dict[str, Tensor]:
        return {"adda.domain": domain_losses(self.discriminator(torch.cat([outputs.source.z, outputs.weak.z]))).mean()}

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """The discriminator's loss on the target, with its label inverted."""
        return {"disguise": softplus(-self.discriminator(outputs.weak.z)).mean()}
