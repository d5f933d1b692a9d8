"""One file a kind of input. Each gives an index of images and labels."""

from collections.abc import Sequence
from pathlib import Path

from fastuda.data.index import SUFFIXES, Index, make_index
from fastuda.data.memory import Data, in_memory
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.folders import read_folder
from fastuda.data.readers.lists import read_list
from fastuda.data.readers.objects import read_object
from fastuda.data.readers.packs import find_packs, read_packs, sample_finder
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import PathLike, user_path


def read_index(
    data: Data, root: PathLike | None = None, replace_prefix: Sequence[str] = (), labels: bool = True
) -> Index:
    """Index any kind of data that docs/data.md names. Without `labels`, no fault in them is an error."""

    def finder(home: Path) -> Finder:
        swaps = [replace_prefix] if isinstance(replace_prefix, str) else replace_prefix
        return Finder(home, user_path(root) if root else None, swaps, sample_finder())

    if given := in_memory(data, "images"):
        return read_object(given, finder(Path.cwd()), labels)
    path = user_path(data)
    if packs := find_packs(path):
        return read_packs(path, packs, finder(path if path.is_dir() else packs[0].parent), labels)
    if path.is_dir():
        return read_folder(path)
    if not path.is_file():
        raise FastudaError(f"No such file or folder: {path}")
    if path.suffix.lower() in SUFFIXES:
        return make_index(str(path), [str(path)], [""])
    return read_list(path, finder(path.parent), labels)
