"""Data that the user passes in Python, in the settings that otherwise hold a path."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A path or a pattern; a DataFrame or a data set; or images. These have no type in common.
Data = Any


@dataclass(frozen=True)
class InMemory:
    """A run stores only its name, so one that is read back from `config.toml` has no `data`."""

    role: str
    data: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"<{self.role} in memory>"


def several(data: Data) -> bool:
    """Whether this is a list of data sets, and not one data set that is a list of images or of their records."""
    if not (isinstance(data, list | tuple) and data):
        return False
    first = data[0]
    if isinstance(first, list | tuple):
        return bool(first) and isinstance(first[0], list | tuple | Mapping)
    return not isinstance(first, Mapping)


def in_memory(data: Data, role: str) -> InMemory | None:
    """None for a path."""
    if isinstance(data, str) and (stored := re.fullmatch(r"<(.+) in memory>", data)):
        return InMemory(stored[1])
    if isinstance(data, str | os.PathLike):
        return None
    return data if isinstance(data, InMemory) else InMemory(role, data)
