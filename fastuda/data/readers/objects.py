"""Picks the reader for an object in memory."""

import sys
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastuda.data.encoding import ARRAYS, ENCODED, is_image_record
from fastuda.data.index import Index, make_index
from fastuda.data.memory import InMemory
from fastuda.data.readers.datasets import dataset_table, is_record, plain_images
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.frames import frame_table
from fastuda.data.readers.hugging_face import hugging_face_table
from fastuda.data.readers.tables import read_table
from fastuda.runtime.errors import FastudaError, some


def _is_a(data: Any, library: str, kind: str) -> bool:
    """Whoever has such an object has imported its library."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _is_one_image(data: Any) -> bool:
    if isinstance(data, ARRAYS):  # one of a single axis may hold paths or images
        return data.ndim not in (1, 4)
    return isinstance(data, (Image.Image, *ENCODED)) or is_image_record(data)


def read_object(given: InMemory, find: Finder, labels: bool) -> Index:
    name, data = str(given), given.data
    if data is None:
        raise FastudaError(
            f"The run's {given.role} was data in memory, which a run does not store. "
            f"Pass it again as `{given.role}=` in Python."
        )
    if _is_one_image(data):
        data = [data]
    if _is_a(data, "pandas", "DataFrame"):
        return read_table(frame_table(name, data), find, labels)
    if _is_a(data, "datasets", "Dataset"):
        return read_table(hugging_face_table(name, data), find, labels)
    if isinstance(data, Mapping):
        raise FastudaError(f"{name} holds the parts {some(map(repr, data), len(data))}. Give one of them.")
    if isinstance(data, DataLoader):
        raise FastudaError(f"{name} is a DataLoader, and fastuda makes its own batches. Give its `.dataset`.")
    if isinstance(data, IterableDataset) or _is_a(data, "datasets", "IterableDataset"):
        raise FastudaError(f"{name} can only be iterated. Give a map-style data set, or the path of its shards.")
    if isinstance(data, Iterable) and not isinstance(data, Dataset):
        data = list(data)
        if not (data and is_record(data[0])):
            return make_index(name, plain_images(name, data), [""] * len(data))
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise FastudaError(f"{name} is of the type {type(data).__name__}. Give a path, images or a map-style data set.")
    return read_table(dataset_table(name, data, labels), find, labels)
