"""A table with a row an image, written during training."""

import torch
from torch import Tensor, nn


class Bank(nn.Module):
    rows: Tensor

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(count, width))

    def fill(self, rows: Tensor) -> None:
        self.rows.copy_(rows)

    def write(self, index: Tensor, rows: Tensor) -> None:
        """Where an index repeats, its last row wins. A row that is not finite is dropped."""
        rows = rows.detach()
        # Repeats all write the same row, so the device's write order cannot matter.
        last = ((index[:, None] == index) * torch.arange(len(index), device=index.device)).amax(1)
        rows = torch.where(rows.isfinite().all(1, keepdim=True), rows, self.rows[index])
        self.rows[index] = rows[last]
