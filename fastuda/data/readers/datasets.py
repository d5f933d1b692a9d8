"""A map-style data set, such as torch's, whose items are images, `(image, label)` pairs or dicts."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch.utils.data import Subset

from fastuda.data.encoding import encode, fault, is_image_record
from fastuda.data.readers.columns import Origin
from fastuda.data.readers.tables import Table, cell_text, holds_images, samples_in_memory
from fastuda.runtime.console import progress
from fastuda.runtime.errors import FastudaError, one_line

# A random flip goes unnoticed in this many second readings once in 65,536 times.
READ_TWICE = 16


def is_record(item: Any) -> bool:
    """Whether an item is more than an image."""
    return isinstance(item, tuple | list | Mapping) and not is_image_record(item)


def dataset_table(name: str, dataset: Any, labels: bool) -> Table:
    origin, rows = Origin(name, "item"), len(dataset)

    def record(row: int) -> Mapping[str, Any]:
        item = dataset[row]
        if not is_record(item):
            return {"image": item}
        if isinstance(item, Mapping):
            return {str(key): value for key, value in item.items()}
        if len(item) > 2 and labels:
            raise ValueError(f"which of its {len(item)} values is the label? Return (image, label), or a dict")
        return dict(zip(("image", "label"), item, strict=False))

    def checked(row: int, heading: str | None = None) -> Any:
        try:
            return record(row) if heading is None else encode(record(row).get(heading))
        except Exception as error:  # the user's own code
            raise FastudaError(f"{origin.at(row)}: {one_line(error).rstrip('.')}.") from error

    first = checked(0) if rows else {}
    if "image" in first and (cause := fault(first["image"])):
        raise FastudaError(f"{origin.at(0)}: {cause}.")

    @cache
    def cells() -> dict[str, list[str]]:
        """In one pass that keeps no image, since each item may cost a decoding."""
        found: dict[str, list[str]] = {key: [] for key, value in first.items() if not holds_images(key, value)}
        with progress("Reading labels", rows, "images") as advance:
            for item in map(checked, range(rows)):
                for heading, column in found.items():
                    column.append(cell_text(item.get(heading)))
                advance(1)
        return found

    def images(heading: str) -> list[str]:
        for row in range(0 if isinstance(dataset, list | tuple) else min(rows, READ_TWICE)):
            if checked(row, heading) != checked(row, heading):
                raise FastudaError(f"{origin.at(row)} differs each time it is read. Remove the random transforms.")
        return samples_in_memory(origin, rows, lambda row: record(row).get(heading))

    return Table(origin, rows, first, lambda heading: cells()[heading], images, {"label": _class_names(dataset)})


def _class_names(dataset: Any) -> Sequence[str]:
    """Those of torchvision's `classes`, unless a transform may have changed the numbers."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return ()
    return names if all(isinstance(name, str) for name in names) else ()


def plain_images(name: str, images: Sequence[Any]) -> list[str]:
    """Images alone. A path among them stays a path."""
    origin = Origin(name, "item")
    for row, image in enumerate(images):
        if cause := fault(image):
            raise FastudaError(f"{origin.at(row)}: {cause}.")
    samples = samples_in_memory(origin, len(images), images.__getitem__)
    return [
        os.path.expanduser(image) if isinstance(image, str | os.PathLike) else sample
        for image, sample in zip(images, samples, strict=True)
    ]
