"""Loads the user's own terms and methods. Only an argument names a plugin: a stored run or a recipe never does."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from zlib import crc32

from fastuda.runtime.errors import FastudaError, one_line
from fastuda.runtime.storage import PathLike, user_path

Plugins = PathLike | Sequence[PathLike]


def listed(plugins: Plugins) -> list[str]:
    return [os.fspath(each) for each in ([plugins] if isinstance(plugins, str | os.PathLike) else plugins)]


def load_plugins(plugins: Plugins) -> None:
    """Each is a Python file, or the name of a module that is installed or in the current folder."""
    for plugin in listed(plugins):
        try:
            _load_file(plugin) if plugin.endswith(".py") or os.sep in plugin else _load_module(plugin)
        except Exception as error:  # the user's own code
            raise FastudaError(f"Cannot load the plugin {plugin}: {one_line(error)}") from error


def _load_module(name: str) -> None:
    sys.path.append(os.getcwd())  # which `python -m fastuda` has, and the installed command lacks
    try:
        import_module(name)
    finally:
        sys.path.pop()


def _load_file(path: str) -> None:
    file = user_path(path)
    spec = spec_from_file_location(f"fastuda_plugin_{crc32(bytes(file)):x}", file)
    if not (spec and spec.loader):
        raise ValueError("it is not a .py file")
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
