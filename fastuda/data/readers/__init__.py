"""One file a kind of input. Each gives an index of images and labels."""

from collections.abc import Sequence

from fastuda.data.index import SUFFIXES, Index, make_index
from fastuda.data.readers.folders import read_folder
from fastuda.data.readers.lists import read_list
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import PathLike, user_path


def read_index(
    data: PathLike, root: PathLike | None = None, replace_prefix: Sequence[str] = (), labels: bool = True
) -> Index:
    """Index a folder, a list or table of images, or one image. Without `labels`, no fault in them is an error."""
    path = user_path(data)
    if path.is_dir():
        return read_folder(path)
    if not path.is_file():
        raise FastudaError(f"No such file or folder: {path}")
    if path.suffix.lower() in SUFFIXES:
        return make_index(str(path), [str(path)], [""])
    swaps = [replace_prefix] if isinstance(replace_prefix, str) else replace_prefix
    return read_list(path, user_path(root) if root else None, swaps, labels)
