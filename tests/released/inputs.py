"""What the runs beside this file were trained on. The bytes must never change: a resume compares their hashes."""

import numpy as np
import torch
from torch import nn

SETTINGS = {"method": "ncl+mcc", "image_size": 8, "steps": 40, "batch_size": 4, "device": "cpu", "precision": "fp32"}
SETTINGS |= {"label_smoothing": 0.2, "augment.cutout": 2, "ncl.k": 2}


def write_images(root):
    for domain, count, shift in (("studio", 4, 0), ("field", 2, 30)):
        for channel, name in ((0, "red"), (2, "blue")):
            (root / domain / name).mkdir(parents=True)
            for number in range(count):
                pixels = (np.arange(9 * 9 * 3).reshape(9, 9, 3) * (7 + 2 * number)) % 61 + shift
                pixels[..., channel] += 120 + 9 * number
                content = b"P6 9 9 255\n" + pixels.astype(np.uint8).tobytes()
                (root / domain / name / f"{number}.ppm").write_bytes(content)
    return root / "studio", root / "field"


def backbone():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def write_deep_images(root):
    """The same images with 12 bits, in one grey channel."""
    for folder in write_images(root):
        for file in folder.glob("*/*.ppm"):
            red = np.frombuffer(file.read_bytes()[11:], np.uint8)[::3]
            file.with_suffix(".pgm").write_bytes(b"P5 9 9 65535\n" + (red * np.uint16(16)).astype(">u2").tobytes())
            file.unlink()
    return root / "studio", root / "field"


def seeded_backbone():
    """A frozen backbone must be the same when its run resumes."""
    module = backbone()
    module[0].weight.data = (
        torch.linspace(-1, 1, 54).view(2, 3, 3, 3).sin().flip(1) * torch.tensor([1, -0.5, 2])[:, None, None]
    )
    module[0].bias.data.zero_()
    return module


# The runs of each kind: how their images are written, and their further settings.
KINDS = {
    "tuned": (write_images, {}),
    "frozen": (write_images, {"freeze_backbone": True, "method": "ncl+leco", "optimizer.name": "adamw"}),
    "deep": (write_deep_images, {"method": "ncl"}),
}
