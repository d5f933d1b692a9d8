"""What a backbone expects of its input."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The side of a square, or a height and a width.
Size = int | tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    image_size: Size
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def gain_and_offset(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`pixel * gain + offset` normalises 8-bit channels."""
        mean, std = torch.tensor(self.mean), torch.tensor(self.std)
        return (1 / (255 * std)).to(device), (-mean / std).to(device)


def sides(size: Size) -> tuple[int, int]:
    """The height and the width."""
    return (size, size) if isinstance(size, int) else size


def stored_size(image_size: Size) -> tuple[int, int]:
    """What images are resized to before cropping."""
    height, width = sides(image_size)
    return round(height * 8 / 7), round(width * 8 / 7)


def margins(image_size: Size) -> tuple[int, int]:
    """The rows and the columns that a crop leaves out."""
    (height, width), stored = sides(image_size), stored_size(image_size)
    return stored[0] - height, stored[1] - width


def normalized(pixels: Tensor, gain: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """N x H x W x 3 bytes as the network's input, in channels_last."""
    # Whole rows at a time: an inner axis of three is not vectorised.
    width = pixels.shape[2]
    rows = torch.addcmul(offset.repeat(width), pixels.flatten(2), gain.repeat(width))
    return rows.to(dtype).view(pixels.shape).permute(0, 3, 1, 2)
