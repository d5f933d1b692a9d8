"""Keeps a step that is not finite out of the weights, with no host read."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Guard(nn.Module):
    """`streak` counts the bad steps in a row, and `skipped` all of them."""

    streak: Tensor
    skipped: Tensor

    def __init__(self, trained: Iterable[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.register_buffer("streak", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("skipped", torch.zeros((), dtype=torch.int64, device=device))
        # BatchNorm's running statistics change in the forward pass, before the loss is known.
        self.statistics = [
            buffer
            for module in trained
            for name, buffer in module.named_buffers()
            if name.endswith(("running_mean", "running_var"))
        ]
        self.statistics = self.statistics or [torch.zeros(1, device=device)]  # a network may have none
        self.sizes = [buffer.numel() for buffer in self.statistics]

    def remember(self) -> Tensor:
        return torch.cat(self.statistics)

    def judge(self, gradients: list[Tensor], remembered: Tensor) -> Tensor:
        """Whether an update is bad. If so, the running statistics go back to `remembered`."""
        bad = ~nn.utils.get_total_norm(gradients, foreach=gradients[0].is_cuda or None).isfinite()
        torch._foreach_copy_(self.statistics, torch.where(bad, remembered, self.remember()).split(self.sizes))
        return bad

    def count(self, bad: Tensor) -> None:
        self.streak.add_(1).mul_(bad)
        self.skipped.add_(bad)
