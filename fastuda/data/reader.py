"""The one reader behind every command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastuda.config import Config
from fastuda.data.classes import Classes, Truth
from fastuda.data.folders import read_folder
from fastuda.data.index import SUFFIXES, Index, make_index
from fastuda.data.lists import read_list
from fastuda.errors import FastudaError

PathLike = str | os.PathLike[str]


def read_index(data: PathLike, root: PathLike | None = None, replace_prefix: Sequence[str] = ()) -> Index:
    """Index a folder, a list or table of images, or one image."""
    path = Path(data).expanduser().absolute()
    if path.is_dir():
        return read_folder(path)
    if not path.is_file():
        raise FastudaError(f"No such file or folder: {path}")
    if path.suffix.lower() in SUFFIXES:
        return make_index(str(path), [str(path)], [""])
    swaps = [replace_prefix] if isinstance(replace_prefix, str) else replace_prefix
    return read_list(path, Path(root).expanduser().absolute() if root else None, swaps)


@dataclass(frozen=True)
class Task:
    """A run's data. Target and test labels are in `truth` alone, which only evaluation reads."""

    classes: Classes
    source: Index
    target: Index
    test: Index | None
    truth: Truth | None


def read_task(config: Config) -> Task:
    def read(path: Path) -> Index:
        return read_index(path, config.root, config.replace_prefix)

    source = read(config.source)
    classes = Classes.of_source(source)
    target = read(config.target)
    advice = "If those are not classes, add --unlabelled-target."
    truth = None if config.unlabelled_target else classes.match(target, advice)
    test = read(config.test) if config.test else None
    if test and (truth := classes.match(test)) is None:
        raise FastudaError(f"The test data {test.origin} has no labels.")
    return Task(classes, source, target.without_labels(), test.without_labels() if test else None, truth)
