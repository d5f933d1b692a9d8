"""The index of a data set, and the limits on its size."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fastuda.runtime.errors import FastudaError

MAX_IMAGES = 20_000_000
MAX_CLASSES = 10_000  # some losses, and the measures of smoothness, take a matrix of classes by classes
UNLABELLED = -1

# HEIC is listed so that such photos are named as unreadable, not passed over.
EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "avif", "tif", "tiff", "ppm", "pgm", "heic")
SUFFIXES = tuple(f".{extension}" for extension in EXTENSIONS)

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Index:
    """Image paths, and for each a position in `classes` or UNLABELLED."""

    origin: str
    paths: list[str]
    labels: Integers
    classes: tuple[str, ...] = ()
    # The number that a list gave each class, if it used numbers.
    numbers: dict[str, int] = field(default_factory=dict)
    # The number that most images of each folder have, if the folders are classes.
    folders: dict[str, int] = field(default_factory=dict)
    # False for subfolders, or a column of an unknown name, that need not be classes.
    surely_labelled: bool = True
    guessed_column: str = ""
    # Why there are no labels, where the data seems to have some.
    doubt: str = ""

    def __len__(self) -> int:
        return len(self.paths)

    def without_labels(self) -> "Index":
        return Index(self.origin, self.paths, np.full(len(self), UNLABELLED))

    def relabelled(self, labels: Integers, classes: tuple[str, ...]) -> "Index":
        """Without the images that are now UNLABELLED."""
        rows = np.flatnonzero(labels != UNLABELLED)
        return Index(self.origin, [self.paths[row] for row in rows], labels[rows], classes)


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def make_index(origin: str, paths: list[str], names: Sequence[str]) -> Index:
    """Index images by class name; an empty name means no label. Classes are sorted."""
    if not paths:
        raise FastudaError(f"No images found in {origin}.")
    cleaned = {name: clean_name(name) for name in set(names)}
    classes = tuple(sorted(set(cleaned.values()) - {""}))
    position = {name: place for place, name in enumerate(classes)}
    label_of = {name: position.get(clean, UNLABELLED) for name, clean in cleaned.items()}
    return Index(origin, paths, np.fromiter(map(label_of.__getitem__, names), np.int64, len(names)), classes)


def check_image_count(origin: str, count: int) -> None:
    if count > MAX_IMAGES:
        raise FastudaError(f"{origin} has more than {MAX_IMAGES:,} images, which is the limit. Use a subset.")
