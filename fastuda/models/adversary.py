"""The discriminator and the gradient reversal in front of it."""

import torch
from torch import Tensor, nn

HIDDEN = 1024


def discriminator(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
    )


def reverse_gradient(x: Tensor, progress: Tensor, ceiling: float = 1.0) -> Tensor:
    """`x`, with its gradient times `-ceiling * (2 / (1 + exp(-10 progress)) - 1)`."""
    return x.detach() - ceiling * torch.tanh(5 * progress) * (x - x.detach())
