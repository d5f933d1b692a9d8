"""What the runs beside this file were trained on. The bytes must never change: a resume compares their hashes."""

import numpy as np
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
