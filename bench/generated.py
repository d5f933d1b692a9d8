"""Stand-ins for the benchmarks, with their counts, formats and typical image sizes."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

# Beyond this many images a domain, files are hard links. Each is still decoded, but the page cache holds them all.
DISTINCT = 1000


class Domain(NamedTuple):
    images: int
    suffix: str
    size: tuple[int, int]


# Classes, source and target.
DATA_SETS = {
    "toy": (3, Domain(48, "jpg", (48, 40)), Domain(24, "png", (40, 40))),
    "office31": (31, Domain(2817, "jpg", (300, 300)), Domain(795, "jpg", (560, 560))),
    "visda": (12, Domain(152_397, "png", (384, 216)), Domain(55_388, "jpg", (240, 220))),
    "domainnet": (345, Domain(120_906, "jpg", (600, 450)), Domain(50_416, "jpg", (400, 360))),
}


def write_domain(folder: Path, domain: Domain, classes: int, seed: int, distinct: int = DISTINCT) -> Path:
    """Class folders of blobs with a little grain. Each class has its own colour, so there is something to learn."""
    random = np.random.default_rng(seed)
    colors = np.random.default_rng(0).uniform(50, 205, (classes, 3))
    distinct = classes * max(1, distinct // classes)
    for label in range(min(classes, domain.images)):
        (folder / f"class{label}").mkdir(parents=True)

    def path(number: int) -> Path:
        return folder / f"class{number % classes}" / f"{number}.{domain.suffix}"

    grain = random.integers(-3, 4, (*domain.size[::-1], 3))
    for number in range(domain.images):
        if number >= distinct:
            os.link(path(number % distinct), path(number))
            continue
        blobs = random.normal(colors[number % classes] + 10 * seed, 40, (12, 12, 3)).clip(0, 255).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(blobs).resize(domain.size, Image.Resampling.BICUBIC))
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(path(number), quality=85, compress_level=1)
    return folder


def write_data_set(name: str, folder: Path) -> tuple[Path, Path]:
    classes, source, target = DATA_SETS[name]
    return write_domain(folder / "source", source, classes, 0), write_domain(folder / "target", target, classes, 1)
